// The functions of NVIDIA's libcuda.so.1 that Triton calls, with the emulator behind them.
//
// The numbers and layouts are those of cuda.h. That header is not included, so that one build
// serves every release of Triton. A device's number is its architecture, such as 90 for sm_90.

#include "gpu_limits.h"
#include "launch.h"

namespace {

enum Status { kSuccess = 0, kInvalidValue = 1, kLaunchFailed = 719, kNotSupported = 801 };

enum DeviceAttribute {
  kWarpSize = 10,
  kMostRegisters = 12,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kSharedInMultiprocessor = 81,
  kMostShared = 97,
};

enum FunctionAttribute { kMostThreads = 0, kRegisterCount = 4, kAllowedShared = 8 };

struct LaunchConfig {
  uint32_t grid_x, grid_y, grid_z;
  uint32_t block_x, block_y, block_z;
  uint32_t shared_bytes;
  void* stream;
  void* attributes;
  uint32_t attribute_count;
};

int current_device = 0;
LaunchNotes* next_notes = nullptr;
std::string last_error;

// Triton raises a RuntimeError with the text of any status other than success.
template <class Body>
Status reporting_errors(Body body) {
  constexpr int kLongestText = 900;  // Triton copies it into a buffer of 1,024 characters.
  try {
    body();
    return kSuccess;
  } catch (const std::exception& error) {
    last_error = std::string(error.what()).substr(0, kLongestText);
    return kLaunchFailed;
  }
}

template <class Value>
Status answer(Value* place, Value value) {
  *place = value;
  return kSuccess;
}

int device_attribute(int attribute, int device) {
  if (attribute == kWarpSize) return kLanes;
  if (attribute == kMostRegisters) return kRegistersInBlock;
  if (attribute == kCapabilityMajor) return device / 10;
  if (attribute == kCapabilityMinor) return device % 10;
  if (attribute == kMostShared || attribute == kSharedInMultiprocessor) {
    return most_shared_bytes(device);
  }
  return 0;  // Triton also asks for clock rates and the like, which no launch depends on.
}

void check_launch(const LaunchConfig& config, const Kernel& kernel) {
  if (config.grid_z != 1 || config.attribute_count != 0) unknown("this kind of launch");
  require(next_notes, "a launch that the emulator was not told of");
  require(kernel.listing.architecture == current_device, "a kernel for another architecture");
  require(config.grid_x <= kMostGridWidth && config.grid_y <= kMostGridHeight, "too large a grid");
  const int threads = config.block_x * config.block_y * config.block_z;
  require(threads == kernel.listing.threads, "a block of another size than the kernel's");
  require(threads <= most_threads(kernel.registers_per_thread), "too many registers for a block");
  require(config.shared_bytes <= kernel.allowed_shared_bytes, "too much shared memory");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// These two are the emulator's own.

void emulator_use_device(int architecture) { current_device = architecture; }
void emulator_expect_launch(LaunchNotes* notes) { next_notes = notes; }

// Kernels. A module has just one, so the same pointer stands for both.

Status cuModuleLoadData(Kernel** module, const char* cubin) {
  return reporting_errors([&] { *module = new Kernel(read_cubin(cubin)); });
}

Status cuModuleGetFunction(Kernel** function, Kernel* module, const char* name) {
  *function = module;
  return reporting_errors([&] { require(module->listing.name == name, "no kernel of that name"); });
}

Status cuModuleUnload(Kernel* module) {
  delete module;
  return kSuccess;
}

Status cuFuncGetAttribute(int* value, int attribute, Kernel* kernel) {
  if (attribute == kMostThreads) return answer(value, most_threads(kernel->registers_per_thread));
  return answer(value, attribute == kRegisterCount ? kernel->registers_per_thread : 0);
}

Status cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  if (attribute != kAllowedShared || value > most_shared_bytes(current_device))
    return kInvalidValue;
  kernel->allowed_shared_bytes = value;
  return kSuccess;
}

Status cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, void** arguments, void**) {
  return reporting_errors([&] {
    check_launch(*config, *kernel);
    const Grid grid = {config->grid_x, config->grid_y};
    Launch(*kernel, grid, config->shared_bytes, arguments, *next_notes).run();
  });
}

Status cuGetErrorString(Status, const char** text) { return answer(text, last_error.c_str()); }

// Devices and contexts. There is one context, which is always current.

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return reporting_errors([&] { *value = device_attribute(attribute, device); });
}

Status cuDeviceGet(int* device, int number) { return answer(device, number); }
Status cuCtxGetDevice(int* device) { return answer(device, current_device); }
Status cuCtxGetCurrent(int** context) { return answer(context, &current_device); }
Status cuFuncSetCacheConfig(Kernel*, int) { return kSuccess; }

// The device's address of a tensor is the host's.
Status cuPointerGetAttribute(uint64_t* value, int, uint64_t address) {
  return answer(value, address);
}

// Triton links to these, but no launch here calls them.

Status cuInit() { return kNotSupported; }
Status cuDriverGetVersion() { return kNotSupported; }
Status cuDeviceGetCount() { return kNotSupported; }
Status cuDevicePrimaryCtxRetain() { return kNotSupported; }
Status cuCtxSetCurrent() { return kNotSupported; }
Status cuCtxGetLimit() { return kNotSupported; }
Status cuCtxSetLimit() { return kNotSupported; }
Status cuPointerGetAttributes() { return kNotSupported; }
Status cuStreamIsCapturing() { return kNotSupported; }

}  // extern "C"
#pragma GCC visibility pop
