// Includes all code that is not always inlined, before any target pragma. That code must be
// compiled for the baseline instruction set, since the linker may share it with other source files.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/label.h"
#include "core/problem.h"
#include "core/profile.h"
#include "core/steps.h"
#include "cpu/walk.h"

#define XENT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define XENT_BEGIN_TARGET(features) \
  XENT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define XENT_END_TARGET XENT_PRAGMA(clang attribute pop)
#else
#define XENT_BEGIN_TARGET(features) XENT_PRAGMA(GCC push_options) XENT_PRAGMA(GCC target(features))
#define XENT_END_TARGET XENT_PRAGMA(GCC pop_options)
#endif
