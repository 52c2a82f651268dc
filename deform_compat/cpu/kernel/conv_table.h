// The stages that copy the input into the table, and the gradient table into grad_input.
// README.h draws the table in its section 4.
#pragma once

#include "conv_layout.h"
#include "shuffle.h"

template <class T>
i64 table_bytes(const ConvJob& job) {
  const ConvLayout<T> layout(job);
  const i64 overhang = kNarrow<T>;  // A load from a thin table reads on past its cell.
  return (layout.blocks * layout.steps.block + overhang) * sizeof(T);
}

// An item is a part of the blocks, in a part of one image's slice rows. Those are numbered as they
// lie in the table, with the border's. In this file, "row" is short for a slice row.
template <class T>
class TableWorker {
 public:
  TableWorker(const ConvJob& job, Scratch&) : job_(job), layout_(job) {}
  static i64 items(const ConvJob& job) { return job.images * row_parts(job) * block_parts(job); }

 protected:
  static constexpr i64 kPixelsInItem = 4096;
  static constexpr i64 kBlocksInItem = 4;

  static i64 slice_rows(const ConvJob& job) { return table_rows(job) * table_slices(job); }
  static i64 row_parts(const ConvJob& job) {
    return smaller(1 + input_pixels(job) / kPixelsInItem, slice_rows(job));
  }
  static i64 block_parts(const ConvJob& job) {
    return divide_up(ConvLayout<T>(job).blocks, kBlocksInItem);
  }

  struct Share {
    Range blocks, rows;
    i64 image;
  };

  // Items are numbered as [image][row part][block part].
  Share share_of(i64 item) const {
    const i64 along_rows = row_parts(job_);
    const i64 along_blocks = block_parts(job_);
    Share share;
    share.blocks = part_of(layout_.blocks, item % along_blocks, along_blocks);
    share.rows = part_of(slice_rows(job_), item / along_blocks % along_rows, along_rows);
    share.image = item / along_blocks / along_rows;
    return share;
  }

  // The input's pixel at the start of a row, or kBorder for a row that holds only zeros.
  static constexpr i64 kBorder = -1;
  i64 first_pixel_of(i64 row) const {
    const i64 z = row % table_slices(job_) - slices_in_front(job_);
    const i64 y = row / table_slices(job_) - kRowsAbove;
    const bool is_inside = z >= 0 && z < job_.z.length && y >= 0 && y < job_.y.length;
    return is_inside ? (z * job_.y.length + y) * job_.x.length : kBorder;
  }

  // The address of a row's cell at x = 0.
  T* row_of(void* table, i64 block, i64 image, i64 row) const {
    const i64 cell = image * cells_per_image(job_) + row * cells_per_slice_row(job_) + 1;
    return static_cast<T*>(table) + block * layout_.steps.block + cell * layout_.cell_lanes;
  }

  // Between [channel][x] and [x][lane], a row is transposed in squares of one narrow vector a side.
  // This calls square(x, first lane) for each of them; the last ones overlap their neighbours.
  // Where squares do not fit, it calls single(x, first lane) for each pixel instead.
  template <class Square, class Single>
  INLINE void cover_row(bool allows_squares, Square square, Single single) const {
    constexpr int side = kNarrow<T>;
    const i64 width = job_.x.length;
    const i64 cell_lanes = layout_.cell_lanes;
    const bool in_squares = allows_squares && width >= side;
    for (i64 x = 0; x < width; x += in_squares ? side : 1) {
      for (i64 lane = 0; lane < cell_lanes; lane += side) {
        if (in_squares) {
          square(smaller(x, width - side), lane);
        } else {
          single(x, lane);
        }
      }
    }
  }

  const ConvJob& job_;
  const ConvLayout<T> layout_;
};

template <class T>
class PackTable : public TableWorker<T> {
 public:
  using TableWorker<T>::TableWorker;

  void run(i64 item) const {
    const auto share = this->share_of(item);
    // The loops follow the order of the input's memory.
    const bool channels_first = job_.input.pixel_step == 1;
    const Range outer = channels_first ? share.blocks : share.rows;
    const Range inner = channels_first ? share.rows : share.blocks;
    with_storage<T>(job_.input.type, [&](auto stored) {
      for (i64 i = outer.begin; i < outer.end; ++i) {
        for (i64 j = inner.begin; j < inner.end; ++j) {
          const i64 block = channels_first ? i : j;
          const i64 row = channels_first ? j : i;
          pack_row(job_.input.as(stored), block, share.image, row);
        }
      }
    });
  }

 private:
  using TableWorker<T>::job_;
  using TableWorker<T>::layout_;

  template <class S>
  void pack_row(const S* input, i64 block, i64 image, i64 row) const {
    constexpr int side = kNarrow<T>;
    const ConvJob& job = job_;
    const Range channels = layout_.channels_of(block);
    const i64 filled_lanes = smaller(channels.size(), side);  // of each narrow vector
    const i64 cell_lanes = layout_.cell_lanes;
    const i64 channel_step = job.input.channel_step;
    const i64 pixel_step = job.input.pixel_step;
    const i64 first_pixel = this->first_pixel_of(row);
    T* to = this->row_of(job.table, block, image, row);
    if (first_pixel == this->kBorder) {
      memset(to - cell_lanes, 0, layout_.steps.slice * sizeof(T));
      return;
    }
    const S* from = input + image * job.input.image_step + channels.begin * channel_step +
                    first_pixel * pixel_step;

    // These are the border's cells to the left and to the right.
    memset(to - cell_lanes, 0, cell_lanes * sizeof(T));
    memset(to + job.x.length * cell_lanes, 0, cell_lanes * sizeof(T));

    // With channels last, a cell is a plain copy unless it needs zeros to fill it.
    if (channel_step == 1 && channels.size() == cell_lanes) {
      for (i64 to_do = job.x.length; to_do > 0; --to_do, to += cell_lanes, from += pixel_step) {
        convert<T>(to, from, cell_lanes);
      }
      return;
    }
    const auto square = [=](i64 x, i64 lane) __attribute__((always_inline)) {
      Narrow<T> vectors[side];
      UNROLL for (int channel = 0; channel < side; ++channel) {
        vectors[channel] = channel < filled_lanes
                               ? read<side>(from + (lane + channel) * channel_step + x)
                               : Narrow<T>{};
      }
      transpose(vectors);
      UNROLL for (int pixel = 0; pixel < side; ++pixel)
        store(to + (x + pixel) * cell_lanes + lane, vectors[pixel]);
    };
    const auto single = [=](i64 x, i64 lane) {
      const S* pixel = from + x * pixel_step + lane * channel_step;
      T* cell = to + x * cell_lanes + lane;
      if (cell_lanes >= side) store(cell, Narrow<T>{});
      for (i64 channel = 0; channel < filled_lanes; ++channel) {
        store(cell + channel, read<1>(pixel + channel * channel_step));
      }
    };
    this->cover_row(/*allows_squares=*/pixel_step == 1 && cell_lanes >= side, square, single);
  }
};

// What was scattered onto the border is left behind.
template <class T>
class UnpackTable : public TableWorker<T> {
 public:
  using TableWorker<T>::TableWorker;

  void run(i64 item) const {
    const auto share = this->share_of(item);
    with_storage<T>(job_.grad_input.type, [&](auto stored) {
      for (i64 block = share.blocks.begin; block < share.blocks.end; ++block) {
        for (i64 row = share.rows.begin; row < share.rows.end; ++row) {
          unpack_row(job_.grad_input.as(stored), block, share.image, row);
        }
      }
    });
  }

 private:
  using TableWorker<T>::job_;
  using TableWorker<T>::layout_;

  template <class S>
  void unpack_row(S* grad_input, i64 block, i64 image, i64 row) const {
    constexpr int side = kNarrow<T>;
    const i64 first_pixel = this->first_pixel_of(row);
    if (first_pixel == this->kBorder) return;
    const ConvJob& job = job_;
    const Range channels = layout_.channels_of(block);
    const i64 filled_lanes = smaller(channels.size(), side);  // of each narrow vector
    const i64 cell_lanes = layout_.cell_lanes;
    const i64 channel_step = input_pixels(job);
    const T* from = this->row_of(job.grad_table, block, image, row);
    S* to = grad_input + (image * job.channels + channels.begin) * channel_step + first_pixel;

    const auto square = [=](i64 x, i64 lane) __attribute__((always_inline)) {
      Narrow<T> vectors[side];
      UNROLL for (int pixel = 0; pixel < side; ++pixel)
        vectors[pixel] = load_narrow(from + (x + pixel) * cell_lanes + lane);
      transpose(vectors);
      UNROLL for (int channel = 0; channel < side; ++channel) {
        if (channel < filled_lanes) {
          write(to + (lane + channel) * channel_step + x, vectors[channel]);
        }
      }
    };
    const auto single = [=](i64 x, i64 lane) {
      for (i64 channel = lane; channel < lane + filled_lanes; ++channel) {
        write(to + channel * channel_step + x, load<1>(from + x * cell_lanes + channel));
      }
    };
    this->cover_row(/*allows_squares=*/cell_lanes >= side, square, single);
  }
};
