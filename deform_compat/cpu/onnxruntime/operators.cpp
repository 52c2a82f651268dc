// Registers our operators with ONNX Runtime. __init__.py maps the files.
//
// Layers that differ have different functions in a file, which therefore have different names:
// DeformAttention_0, DeformAttention_1 and so on. Each such name is an operator here, once for each
// type of float. The runtime prefers an operator to a function of the same name.
#include <new>

#include "aggregate.h"
#include "attention.h"
#include "processor.h"

namespace {

constexpr const char* kDomain = "deform_compat";
constexpr int kNames = 32;  // for each kind of layer
// Once a name is registered, the runtime refuses any other type for it, and ignores the function.
constexpr ort::ElementType kTypes[] = {ort::kFloat, ort::kHalf, ort::kBfloat};

// What a session keeps for one node. Several threads may run it at once, and none changes it.
template <class Layer>
struct Kernel {
  const ort::Api& api;
  Sums* const sums;
  const Layer layer;

  static ort::Status* create(const ort::Operator*, const ort::Api* api, const ort::KernelInfo* info,
                             void** result) {
    Attributes attributes(*api, info);
    void* memory = allocate(sizeof(Kernel));
    if (attributes.require(memory, "deform_compat: the CPU kernel ran out of memory")) {
      *result = new (memory) Kernel{*api, best_instruction_set().sums, Layer(attributes)};
    }
    if (memory && attributes.error()) {
      destroy(memory);
      *result = nullptr;
    }
    return attributes.error();
  }

  static ort::Status* compute(void* memory, ort::KernelContext* context) {
    const Kernel& kernel = *static_cast<const Kernel*>(memory);
    Run run(kernel.api, context, kernel.sums);
    kernel.layer.compute(run);
    return run.error();
  }

  static void destroy(void* memory) {
    if (!memory) return;
    static_cast<Kernel*>(memory)->~Kernel();
    release(memory);
  }
};

struct NamedOperator : ort::Operator {
  char name[24];
  ort::ElementType type;  // of the first input and the output

  static const NamedOperator& of(const ort::Operator* base) {
    return *static_cast<const NamedOperator*>(base);
  }
};

template <class Layer>
constexpr NamedOperator make_operator(int number, ort::ElementType type) {
  using Self = const ort::Operator*;
  NamedOperator made{};
  int length = 0;
  for (; Layer::kName[length]; ++length) made.name[length] = Layer::kName[length];
  made.name[length++] = '_';
  if (number >= 10) made.name[length++] = '0' + number / 10;
  made.name[length] = '0' + number % 10;
  made.type = type;

  made.version = ort::kVersion;
  made.GetName = [](Self self) -> const char* { return NamedOperator::of(self).name; };
  made.GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
  made.GetInputTypeCount = [](Self) { return Layer::kInputs; };
  made.GetInputType = [](Self self, size_t index) {
    // Coordinates may be float32 beside a half type. Each run checks the other inputs' types.
    return index == 0 ? NamedOperator::of(self).type : ort::kAnyType;
  };
  made.GetOutputTypeCount = [](Self) -> size_t { return 1; };
  made.GetOutputType = [](Self self, size_t) { return NamedOperator::of(self).type; };
  made.GetInputCharacteristic = [](Self, size_t) { return 0; };
  made.GetOutputCharacteristic = [](Self, size_t) { return 0; };
  made.GetInputMemoryType = [](Self, size_t) { return 0; };
  made.GetStartVersion = [](Self) { return 1; };
  made.GetEndVersion = [](Self) { return INT32_MAX; };
  made.CreateKernelV2 = Kernel<Layer>::create;
  made.KernelComputeV2 = Kernel<Layer>::compute;
  made.KernelDestroy = Kernel<Layer>::destroy;
  return made;
}

struct Operators {
  NamedOperator all[2 * kNames * (sizeof kTypes / sizeof kTypes[0])] = {};

  constexpr Operators() {
    NamedOperator* next = all;
    for (int number = 0; number < kNames; ++number) {
      for (const ort::ElementType type : kTypes) {
        *next++ = make_operator<Attention>(number, type);
        *next++ = make_operator<Aggregate>(number, type);
      }
    }
  }
};

// The compiler fills this in, so the library runs no code as it loads.
constexpr Operators kOperators;

}  // namespace

// The runtime calls this when a session's options are given the library.
EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  const ort::Api* api = base->GetApi(ort::kVersion);
  if (!api) {
    const char* message = "deform_compat's library needs ONNX Runtime 1.17 or later";
    return base->GetApi(1)->CreateStatus(ort::kFail, message);
  }
  // The domain must outlast every session that is made from these options, so it is never freed.
  ort::Domain* domain = nullptr;
  if (ort::Status* error = api->CreateCustomOpDomain(kDomain, &domain)) return error;
  for (const NamedOperator& named : kOperators.all) {
    if (ort::Status* error = api->CustomOpDomain_Add(domain, &named)) return error;
  }
  return api->AddCustomOpDomain(options, domain);
}

// For a program that wants to know: "avx512", "avx2" or "baseline".
EXPORT const char* deform_compat_instruction_set() { return best_instruction_set().name; }
