// torch's stable ABI as of 2.10, so that one binary loads in that release and every later one.
#pragma once

#define TORCH_TARGET_VERSION 0x020a000000000000

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>
