// The products of the tail with the weight and with the input, in FP8.
//
// FP8 wgmma needs its right operand with the summed axis innermost, so the weight and the input are
// first transposed into e4m3.
//
// The tensor cores keep only about 14 bits of a sum. A trained model's rows point the same way, so
// those truncation errors add up. The kernels therefore sum only short runs of the axis on the
// tensor cores, and add the runs in float32.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/gemm/tail.h"

namespace xent::gemm {

// The hidden units in a tile of a gradient.
constexpr int kTileColumns = 192;

// An operand's rows are the hidden units, reordered within spans of this length so that each thread
// gets four adjacent results. The tokens of the transposed tail are reordered in the same way.
constexpr int kOperandSpan = 16;

// The weight's gradient moves to float32 after this many tokens, and the input's after each class
// tile. On distilgpt2's hidden states, the weight's error is 3e-3 with 256 and 7e-3 with 1024.
constexpr int kChunkTokens = 256;

// Hands out the parts of one buffer in turn. Without a buffer, it only counts their bytes.
class Parts {
 public:
  explicit Parts(void* buffer = nullptr) : buffer_(static_cast<uint8_t*>(buffer)) {}

  template <class T>
  T* take(int64_t count) {
    void* part = buffer_ != nullptr ? buffer_ + bytes_ : nullptr;
    bytes_ += round_up<int64_t>(count * static_cast<int64_t>(sizeof(T)), kFp8Depth);
    return static_cast<T*>(part);
  }

  int64_t bytes() const { return bytes_; }

 private:
  uint8_t* buffer_;
  int64_t bytes_ = 0;
};

// Returns the divisor that takes values up to `largest` to e4m3's range.
XENT_INLINE float scale_for(float largest) {
  return Math<float>::max(largest, 0x1p-100F) / kLargestE4M3;
}

// A matrix of `length` × `hidden`, and its transpose in e4m3, padded with zeros.
struct Fp8Operand {
  const BFloat16* matrix = nullptr;
  int32_t length = 0;
  int32_t hidden = 0;
  int32_t pitch = 0;
  uint8_t* bytes = nullptr;

  XENT_INLINE int32_t rows() const { return round_up(hidden, kOperandSpan); }
  XENT_INLINE int32_t column_tiles() const { return ceil_div(hidden, kTileColumns); }

  XENT_INLINE uint8_t* bytes_of(int32_t unit) const {
    return bytes + int64_t{column_at<kOperandSpan>(unit)} * pitch;
  }
};

// The weight has a scale for each block of a class tile by a column tile.
struct WeightOperand : Fp8Operand {
  float* scales = nullptr;

  void lay_out(Parts& parts) {
    pitch = round_up(length, kTailPitchMultiple);
    bytes = parts.take<uint8_t>(int64_t{rows()} * pitch);
    scales = parts.take<float>(int64_t{column_tiles()} * class_tiles());
  }

  XENT_INLINE int32_t class_tiles() const { return pitch / kTileClasses; }

  XENT_INLINE float* scales_of(int64_t column_tile) const {
    return scales + column_tile * class_tiles();
  }

  // Writes a block's scale, and returns the factor on its values.
  XENT_INLINE float scale_block(int32_t class_tile, int32_t column_tile, float largest,
                                bool writes) const {
    const float scale = scale_for(largest);
    if (writes) scales_of(column_tile)[class_tile] = scale / kMeanRoundingE4M3;
    return 1 / scale;
  }
};

inline int64_t converted_weight_bytes(int32_t classes, int32_t hidden) {
  Parts parts;
  WeightOperand{{nullptr, classes, hidden}}.lay_out(parts);
  return parts.bytes();
}

// Each token's term in the weight's gradient has one overall factor. It is split into `factor`,
// which scales the token's input, and 2^`exponent`, which scales its bytes.
struct alignas(8) TokenScale {
  float factor = 0;
  float exponent = -INFINITY;

  // `largest` is the largest magnitude in the token's input.
  static XENT_INLINE TokenScale of(float row_scale, const TailRow& row, float largest) {
    const float whole = row_scale * row.factor / kMeanRoundingE4M3;
    const float size = Math<float>::abs(whole) * scale_for(largest);
    if (size == 0 || row_scale == 0) return {};
    if (!(size <= FLT_MAX)) return {NAN};  // the NaN then reaches every class's gradient
    const int exponent = std::ilogb(size) + 1;
    return {std::ldexp(whole, -exponent), static_cast<float>(exponent)};
  }

  XENT_INLINE float exponent_in_tile(const TailRow& row, float tile_exponent) const {
    return (tile_exponent - row.exponent) + exponent;
  }
};

// Returns the bias with which `lower_bytes` divides by 2 to the power `binades`.
XENT_INLINE uint8_t bias_for(float binades) {
  const float codes = std::fmin(E5M2::kCodesInBinade * binades, 128.0F);  // fmin ignores a NaN
  return static_cast<uint8_t>(128 - static_cast<int>(codes));
}

// Divides four non-negative e5m2 bytes by powers of two, by subtracting from their exponents. A
// byte that underflows clears its top bit, and is then set to 0.
XENT_INLINE uint32_t lower_bytes(uint32_t bytes, uint32_t biases) {
  const uint32_t sums = bytes + biases;
  uint32_t mask = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, 0, 0xba98;" : "=r"(mask) : "r"(sums));
#else
  mask = (sums >> 7 & 0x01010101U) * 0xff;
#endif
  return sums & mask & 0x7f7f7f7fU;
}

// Where a product goes: sums = (adds ? sums : 0) + product + left · rightᵀ.
struct ProductSums {
  AnyArray sums;  // float32; bfloat16 is allowed if `adds` is false
  int32_t rows = 0;
  int32_t hidden = 0;
  bool adds = false;
  const float* left = nullptr;  // this and the next may be null
  const float* right = nullptr;
  int32_t* schedule = nullptr;  // scratch, for a GPU

  // A counter of the tiles taken, and one for each tile.
  int64_t schedule_words() const {
    const int64_t row_tiles = ceil_div(round_up(rows, kTileClasses), kTileRows);
    return 1 + row_tiles * ceil_div(hidden, kTileColumns);
  }
};

// tail · weight, without the rows' scales.
struct InputProduct : ProductSums {
  Tail tail;
  WeightOperand weight;

  void lay_out(Parts& parts) {
    rows = tail.rows;
    schedule = parts.take<int32_t>(schedule_words());
  }
};

// tailᵀ · (row_scales · input). As the kernel reads the bytes of one class tile and one chunk of
// tokens, it rescales them to a common power of two.
struct WeightProduct : ProductSums {
  Tail tail;
  const float* row_scales = nullptr;

  // The rest is scratch.
  Fp8Operand input;
  TokenScale* tokens = nullptr;
  uint8_t* biases = nullptr;      // class tiles × the input's pitch, in the order of `token_at`
  float* chunk_scales = nullptr;  // class tiles × chunks

  void lay_out(Parts& parts) {
    rows = tail.classes;
    schedule = parts.take<int32_t>(schedule_words());
    input = {input.matrix, tail.rows, hidden, round_up(tail.rows, kChunkTokens)};
    input.bytes = parts.take<uint8_t>(int64_t{input.rows()} * input.pitch);
    tokens = parts.take<TokenScale>(tail.rows);
    biases = parts.take<uint8_t>(int64_t{tail.class_tiles()} * input.pitch);
    chunk_scales = parts.take<float>(int64_t{tail.class_tiles()} * chunks());
  }

  XENT_INLINE int32_t chunks() const { return ceil_div(tail.rows, kChunkTokens); }

  // The biases are ordered so that those of one thread's tokens in one step are adjacent.
  static XENT_INLINE int32_t token_at(int32_t place) { return column_at<kFp8Depth>(place); }

  template <class Group>
  XENT_INLINE void choose_biases(int64_t class_tile, int32_t chunk, const Group& group) const {
    const auto exponent_of = [&](int32_t token) XENT_INLINE_LAMBDA {
      if (token >= tail.rows) return -INFINITY;
      const float of_tile = tail.exponents_of(class_tile)[token];
      return tokens[token].exponent_in_tile(tail.of_rows[token], of_tile);
    };
    const int32_t first = chunk * kChunkTokens;
    const int32_t end = first + kChunkTokens;
    float largest = -INFINITY;
    for (int32_t token = first + group.rank(); token < end; token += group.size()) {
      largest = Math<float>::max(exponent_of(token), largest);
    }
    largest = group.max(largest);
    for (int32_t place = first + group.rank(); place < end; place += group.size()) {
      biases[class_tile * input.pitch + place] = bias_for(largest - exponent_of(token_at(place)));
    }
    if (group.rank() == 0) chunk_scales[class_tile * chunks() + chunk] = std::exp2(largest);
  }
};

template <class Product>
int64_t scratch_bytes(int32_t rows, int32_t classes, int32_t hidden) {
  Product product;
  product.tail = {rows, classes};
  product.hidden = hidden;
  Parts parts;
  product.lay_out(parts);
  return parts.bytes();
}

// The tail's part of the bias's gradient, in float32. It is added to the first column of the sums.
struct BiasProduct {
  Tail tail;
  const float* row_scales = nullptr;
  float* sums = nullptr;
  int32_t columns = 0;

  XENT_INLINE float factor(int64_t row, int64_t class_tile) const {
    return row_scales[row] * tail.of_rows[row].of_tile(tail.exponents_of(class_tile)[row]);
  }
};

}  // namespace xent::gemm
