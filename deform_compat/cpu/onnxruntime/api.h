// The part of ONNX Runtime's C interface that we use, as of its version 17.
//
// The runtime's wheel has no header. Its table of functions only ever grows at the end, so a
// function's place in that table is the same in every later release.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace ort {

constexpr uint32_t kVersion = 17;  // the first with KernelContext_ParallelFor

struct Status;  // an error; a null pointer means success
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct Value;
struct TensorInfo;
struct Operator;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum ElementType : int {
  kAnyType = 0,
  kFloat = 1,
  kInt32 = 6,
  kInt64 = 7,
  kHalf = 10,
  kBfloat = 16
};

// The table. Each method has the name that the runtime's own header gives to its function.
class Api {
 public:
#define FUNCTION(place, Result, name, ...)                                         \
  template <class... Arguments>                                                    \
  Result name(Arguments... arguments) const {                                      \
    return reinterpret_cast<Result (*)(__VA_ARGS__)>(table_[place])(arguments...); \
  }

  FUNCTION(0, Status*, CreateStatus, ErrorCode, const char*)
  FUNCTION(26, Status*, CreateCustomOpDomain, const char*, Domain**)
  FUNCTION(27, Status*, CustomOpDomain_Add, Domain*, const Operator*)
  FUNCTION(28, Status*, AddCustomOpDomain, SessionOptions*, Domain*)
  FUNCTION(51, Status*, GetTensorMutableData, Value*, void**)
  FUNCTION(60, Status*, GetTensorElementType, const TensorInfo*, ElementType*)
  FUNCTION(61, Status*, GetDimensionsCount, const TensorInfo*, size_t*)
  FUNCTION(62, Status*, GetDimensions, const TensorInfo*, int64_t*, size_t)
  FUNCTION(65, Status*, GetTensorTypeAndShape, const Value*, TensorInfo**)
  FUNCTION(85, Status*, KernelInfoGetAttribute_float, const KernelInfo*, const char*, float*)
  FUNCTION(86, Status*, KernelInfoGetAttribute_int64, const KernelInfo*, const char*, int64_t*)
  FUNCTION(90, Status*, KernelContext_GetInput, const KernelContext*, size_t, Value**)
  FUNCTION(91, Status*, KernelContext_GetOutput, KernelContext*, size_t, const int64_t*, size_t,
           Value**)
  FUNCTION(99, void, ReleaseTensorTypeAndShapeInfo, TensorInfo*)
  FUNCTION(163, Status*, KernelInfoGetAttributeArray_int64, const KernelInfo*, const char*,
           int64_t*, size_t*)
  FUNCTION(274, Status*, KernelContext_ParallelFor, const KernelContext*, void (*)(void*, size_t),
           size_t tasks, size_t batches, void* argument)
#undef FUNCTION

 private:
  void (*table_[275])();
};

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);  // It gives null if the runtime is older.
  const char* (*GetVersionString)();
};

// The runtime's OrtCustomOp. It never calls the functions that are left null here.
struct Operator {
  uint32_t version;
  void (*CreateKernel)();
  const char* (*GetName)(const Operator*);
  const char* (*GetExecutionProviderType)(const Operator*);
  ElementType (*GetInputType)(const Operator*, size_t);
  size_t (*GetInputTypeCount)(const Operator*);
  ElementType (*GetOutputType)(const Operator*, size_t);
  size_t (*GetOutputTypeCount)(const Operator*);
  void (*KernelCompute)();
  void (*KernelDestroy)(void* kernel);
  int (*GetInputCharacteristic)(const Operator*, size_t);   // 0 means required
  int (*GetOutputCharacteristic)(const Operator*, size_t);  // likewise
  int (*GetInputMemoryType)(const Operator*, size_t);       // 0 means the provider's own
  void (*for_variadic_tensors[4])();
  Status* (*CreateKernelV2)(const Operator*, const Api*, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  void (*InferOutputShapeFn)();
  int (*GetStartVersion)(const Operator*);
  int (*GetEndVersion)(const Operator*);
};

}  // namespace ort
