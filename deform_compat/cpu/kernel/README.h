// Start here. This file maps the CPU kernel, defines its words and draws its layouts. It has no
// code. The words hold for the C++ in this folder and for the Python one folder up.
//
// clang-format off
//
// 1. THE FILES
//
// Python plans the work and allocates the large buffers. C++ runs the loops.
//
//   ../conv.py, ../gather.py        The stages of each operator, in the order in which they run.
//   ../plan.py, ../gather_plan.py   How large the chunks and tiles are, and how many the parts.
//   ../conv_job.py                  Fills the convolution's job.
//   ../jobs.py and job.h            The job, field for field in both languages.
//   ../library.py and kernel.cpp    The two sides of each call into the library.
//
//   The convolution
//     conv_layout.h     Where chunks, spans, blocks, cells and tiles lie.
//     conv_order.h      The order in which output pixels are taken.
//     conv_table.h      Copies the input into the table, and the gradient table back out.
//     conv_weight.h     The same for the weight and its gradient.
//     conv_sampling.h   Locates, blends and scatters a sample.
//     conv_tile.h       Locates a tile's samples, and reads and writes its pixels in a tensor.
//     conv_forward.h    The forward.
//     conv_backward.h   The backward: what one item does in one round.
//     conv_deferred.h   The backward's items, owners and lists, and what happens between rounds.
//     product.h         The matrix product. pairs.h and amx.h have its forms for bfloat16.
//     conv_lookahead.h  Guesses what the next chunk will sample.
//     prefetch.h        Lets a product fetch that.
//   The gather, which is the aggregation and attention in one
//     gather_tile.h     Locates a tile's samples.
//     gather.h          What its three stages share.
//     gather_sums.h     The forward.
//     gather_dots.h     The gradients of positions and weights.
//     gather_scatter.h  The value's gradient.
//   Shared
//     bilinear.h        A sample's coordinates and derivatives.
//     threads.h         Shares a stage's items among threads.
//     storage.h         Reads and writes the four dtypes.
//     basics.h, vector.h, shuffle.h, system.h
//
//
// 2. WORDS FOR ALL OPERATORS
//
//   job      The sizes, the plan and the pointers that Python hands to the kernel.
//   run      The images that a job holds at one time. A large batch takes several runs, so the
//            buffers do not grow with it.
//   stage    An entry point that shares a job's work among threads, such as pack_table. It returns
//            only when all its threads have stopped, so stages never overlap.
//   item     The share of a stage that one thread takes at a time. While a stage runs, no two items
//            write to the same memory. So there are no locks, and results do not depend on which
//            thread took which item.
//   worker   The class that implements a stage. Each thread makes one, with its own scratch memory.
//   part     One of several nearly equal ranges of one axis. An item is one part of each axis.
//   tile     What a worker locates and finishes at one time, so that it stays in the cache:
//            output pixels at consecutive places in the convolution, and consecutive slots in the
//            gather.
//
//   tap      One position of the layer's window; in attention, one point of one level.
//   sample   One bilinear read of an image, for one tap of one output pixel or slot. The read of a
//            volume is trilinear.
//   corner   One of the four pixels around a sample: top left, top right, bottom left, bottom
//            right, always in this order. In a volume there are eight: these four in the front
//            slice, and then in the back one.
//   locate   To turn a sample's offset into its corners and their weights. These bilinear weights
//            have nothing to do with "the weight", which is the layer's.
//   blend    To add up the corners by those weights, which gives the sample's value.
//   scatter  The reverse: to add the sample's gradient to the corners by the same weights.
//   slope    The derivative of a sample's value by one of its coordinates.
//   edge     A coordinate of exactly -1. A sample there has the value 0, but may have a slope.
//   dots     Sums over a sample's channels, as many as it has corners. The gradients of its offset
//            and mask follow from them. bilinear.h has the formula.
//
//   lane     The place of one value in a vector, or in a cell.
//   wide     A vector of the build's full width: 64, 32 or 16 bytes.
//   narrow   A vector of at most 32 bytes. It differs from a wide one only with AVX-512.
//   step     A distance in memory, in values unless its name says otherwise. A stride is always
//            the convolution's.
//   line     A cache line. Images, tables and matrices have rows.
//
// In templates, T is the type of the arithmetic (float or double), S is the type in which a tensor
// is stored (T, Float16 or Bfloat16), and V is a vector. A variable named `at` is a flat index.
//
//
// 3. THE CONVOLUTION'S CHANNELS
//
//   output   One output channel. A channel is otherwise one of the input.
//   group    A weight group, which is torch's `groups`. The channels that share their offsets and
//            mask are always called an offset group.
//   chunk    The channels that are sampled and then multiplied together. A chunk divides a group or
//            is several whole ones, and the same holds for offset groups.
//   span     The channels of a chunk that lie in one offset group. They share their samples'
//            corners and weights.
//   block    The channels of a span that one vector holds, one in each lane. Blocks are wide if the
//            span fills whole wide vectors, and else narrow. Zeros fill up a span's last block.
//
// For 48 channels in 4 offset groups, with chunks of 24 and blocks of 8 lanes:
//
//   channel  0               12              24              36              48
//   chunk    |               0               |               1               |
//   span     |       0       |       1       |       0       |       1       |
//   block    |   0   | 1 ....|   2   | 3 ....|   4   | 5 ....|   6   | 7 ....|
//                        ^^^^ Each odd block has 4 channels, and 4 lanes of zeros.
//
// Spans are numbered within their chunk. A table numbers its blocks on through all chunks.
//
//
// 4. THE CONVOLUTION'S MEMORY
//
//   table    The input, repacked as [block][image][cell][lane], so that one load brings a corner
//            for a whole block. The gradient table collects the input's gradient in that layout.
//   cell     One pixel of one block in a table. Cells are numbered row by row, and on through the
//            images of the run. A pixel's cell has the same number in every block.
//   thin     A table whose spans fill at most half of a narrow vector. To save memory, its cells
//            have only the span's lanes, so a load brings the next cells' lanes too.
//
// A border of zeros surrounds each image, so no load needs a test. A 2 x 3 image has these cells:
//
//             x = -1   0   1   2   3
//     y = -2     ( 0)( 1)  2   3   4     A sample outside the image goes to its image's cell 0.
//     y = -1     ( 5)( 6)  7   8   9     Its corners are then the four zeros in brackets, so no
//                   +-----------+        NaN of the image leaks into it.
//     y =  0      10| 11  12  13| 14
//     y =  1      15| 16  17  18| 19     The corners of a sample at cell c are
//                   +-----------+        c, c + 1, c + cells_per_row and c + cells_per_row + 1.
//     y =  2      20  21  22  23  24
//
//   columns  The values of all samples of one tile and one chunk: a small share of what im2col
//            would make. The forward holds them as [channel][tap][pixel], and the backward as
//            [pixel][block][tap][lane]. In product.h alone, a column is that of any matrix.
//   packed   Said of the weight, or its gradient, in the order of the columns (conv_weight.h).
//   depth    The length of the axis that a matrix product sums over.
//   panel    The share of a product's result that is summed in registers.
//   pair     Two bfloat16 values in the place of one float. Some processors multiply such pairs.
//   tail     A few pixels past a tiny forward's last whole vector. They get plain dot products.
//
// The same code serves volumes. Rank is 2 or 3, "image" means a volume too, and "pixel" a voxel.
//
//   slice    One 2-D plane of a volume, at one z.
//   place    The number of an output pixel in the order in which the run's pixels are taken. Parts
//            and tiles are ranges of places. For an image, that order is the tensor's own.
//   patch    A few rows and columns of one slice of a volume's output.
//   stretch  Output pixels that follow one another both in their places and in a tensor.
//
// A row of a volume's table holds that row of every slice. The border has one slice in front and
// one behind. Each box below is a slice row, with a cell of zeros at either end:
//
//               z = -1    0      1      2
//     y = -2     | 0000 | 0000 | 0000 | 0000 |     The first cell's eight corners are all zeros.
//     y = -1     | 0000 | 0000 | 0000 | 0000 |
//     y =  0     | 0000 | 0ab0 | 0ef0 | 0000 |     This volume has the slices  a b   and   e f
//     y =  1     | 0000 | 0cd0 | 0gh0 | 0000 |                                 c d         g h
//     y =  2     | 0000 | 0000 | 0000 | 0000 |
//
// Its output is taken from top to bottom too. The patches of two slices have this order:
//
//             z = 0            z = 1
//           |  0  |  1  |    |  2  |  3  |
//           |  4  |  5  |    |  6  |  7  |
//
// So a tile's samples lie in a small box, which fits the cache, and pixel parts lie many rows
// apart. If a video were taken slice by slice, it has so few that all parts would sample the same
// cells.
//
//
// 5. HOW THE CONVOLUTION'S BACKWARD SHARES OUT ITS WORK
//
//   pixel part  A part of the run's output pixels.
//   group part  A part of the channels that splits neither an offset group nor a chunk. In spite of
//               its name, it may split a weight group.
//   cut         A part of one group part's chunks. There are several cuts only if each group part
//               is a single offset group.
//
// An item is one pixel part of one cut of one group part. With 3 pixel parts, 2 group parts and
// 2 cuts, the items are:
//
//                      group part 0      group part 1
//                      cut 0   cut 1     cut 0   cut 1
//     pixel part 0   |   0   |   1   | |   2   |   3   |
//     pixel part 1   |   4   |   5   | |   6   |   7   |
//     pixel part 2   |   8   |   9   | |  10   |  11   |
//
// Each gradient is a sum that several items add to, and each avoids a race in its own way:
//
//   The weight's gradient is a sum over output pixels. Each pixel part has its own packed gradient,
//     and the stage unpack_weight adds them up.
//   The offset's and the mask's gradients are sums over an offset group's channels. Each cut has
//     its own tensors, and Python adds them up.
//   The input's gradient is a sum over all samples that touch an input pixel. Items side by side in
//     the drawing have different blocks, and never meet. Items one above another may have samples
//     at the same cells, and a gradient table for each would take too much memory. So they share
//     one, as follows.
//
//   round     Each item does its next tiles, at most job.round_tiles of them. Then the samples that
//             were deferred are scattered. Rounds keep the lists small whatever the image's size.
//   owner     The one item that may write to a cell of the gradient table during a round. An item
//             owns one range of cell numbers, in its own blocks only. The range lies around the
//             pixels that the item is about to do. It may end in the middle of a row, and it moves
//             from round to round.
//   deferred  A sample with a corner that its item does not own. The item scatters none of its
//             corners, and puts the sample on its list instead. Offsets are mostly short, so few
//             samples are deferred.
//   list      An item's deferred samples of one round, with an entry for each block of each.
//
// This is one round for the items 0, 4 and 8 above. The run's cells go from left to right.
//
//   assign_owners divides the cells:
//
//                        |  owned by item 0  |  owned by item 4  |  owned by item 8  |
//
//   conv_backward scatters each sample at once (o), or defers it (x). An x on a boundary has
//   corners on both sides of it:
//
//     item 0's samples   |     o oo o o o    |  x                |                   |
//     item 4's samples   |                x  |    o o oo o o     x                   |
//     item 8's samples   |  x                |                   |    o oo o  o o    |
//
//   add_deferred finishes the x's. Each owner reads the lists of the items 0, 4 and 8 in that
//   order, and adds to the corners that it owns.
//
// In a run's first round, each item clears the cells that it owns before it scatters. After the
// last round, the stage unpack_table copies the gradient table to grad_input. Nothing else writes
// to grad_input.
//
// The order of all additions is fixed, so a call repeats bit for bit on the same number of threads.
// Another number of threads may give another plan, whose sums round differently.
//
// With one pixel part, each item owns all cells of its blocks and nothing is deferred. Rounds then
// only keep each stage short, so that Python sees Ctrl-C.
//
//
// 6. THE GATHER
//
// It reads the value where it lies, as [image][pixel][head][channel], and needs no table.
//
//   query    What gets an output: a query of attention, or an output pixel of the aggregation.
//   head     A head of attention, or a group of the aggregation.
//   level    One map of the value. An image's pixels are numbered on through its levels. The
//            aggregation has a single level.
//   slot     One head of one query. Slots are numbered as [image][query][head].
//   piece    The channels of a head that are held in registers at one time.
//   bundle   Sixteen consecutive queries.
//   band     A range of one image's pixels, whose gradient one item writes.
//   reach    The lowest and the highest pixel that a bundle's samples touch.
//
// An item of the forward, or of gather_dots, is a part of one image's bundles. An item of
// gather_scatter is a part of the heads in one band. It goes through the bundles that reach its
// band, in order, and drops the corners outside the band:
//
//   pixels          |      band 0       |      band 1       |      band 2       |
//   bundle 0           |---- reach ---|                                              band 0
//   bundle 1                     |---- reach ---|                                    bands 0 and 1
//   bundle 2                                       |------- reach ------|            bands 1 and 2
