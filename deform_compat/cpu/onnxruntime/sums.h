// The function that sums.cpp defines, once for each instruction set.
#pragma once

#include "api.h"

// Runs the forward of a GatherJob on the runtime's threads.
using Sums = ort::Status*(const ort::Api& api, const ort::KernelContext* context, const void* job);

Sums sums_baseline, sums_avx2, sums_avx512;
