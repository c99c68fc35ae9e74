#include "cpu/tail_product.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/one_thread.h"

namespace xent::cpu {
namespace {

using namespace gemm;

float element(const Fp8Operand& operand, int64_t row, int32_t unit) {
  return row < operand.length ? widen(operand.matrix[row * operand.hidden + unit]) : 0;
}

// Returns the sum of left[i] times the operand's byte at `first + i`.
float dot(const std::vector<float>& left, const Fp8Operand& operand, int32_t unit, int32_t first) {
  static const auto kValues = [] {
    std::array<float, 256> values{};
    for (size_t byte = 0; byte < values.size(); ++byte) values[byte] = E4M3::widen(byte);
    return values;
  }();
  const uint8_t* bytes = operand.bytes_of(unit) + first;
  float sum = 0;
  for (const float value : left) sum += value * kValues[*bytes++];
  return sum;
}

void store_row(const ProductSums& to, int64_t row, const std::vector<float>& product) {
  for (int32_t unit = 0; unit < to.hidden; ++unit) {
    const int64_t at = row * to.hidden + unit;
    const float value = product[unit] + (to.left != nullptr ? to.left[row] * to.right[unit] : 0);
    write(to.sums, at, value + (to.adds ? read<float>(to.sums, at) : 0));
  }
}

void convert_block(const WeightOperand& weight, int32_t class_tile, int32_t column_tile) {
  const auto for_each = [&](const auto& visit) {
    const int32_t end = std::min((column_tile + 1) * kTileColumns, weight.hidden);
    for (int32_t unit = column_tile * kTileColumns; unit < end; ++unit) {
      for (int32_t i = 0; i < kTileClasses; ++i) {
        const int32_t place = class_tile * kTileClasses + i;
        visit(element(weight, class_at(place), unit), weight.bytes_of(unit)[place]);
      }
    }
  };
  float largest = 0;
  for_each([&](float value, uint8_t&) { largest = std::fmax(std::fabs(value), largest); });
  const float factor = weight.scale_block(class_tile, column_tile, largest, true);
  for_each([&](float value, uint8_t& byte) { byte = E4M3::round(value * factor); });
}

// Unlike a GPU, it keeps the tokens in their order.
void convert_input(const WeightProduct& product) {
  const Fp8Operand& input = product.input;
  for (int32_t token = 0; token < input.length; ++token) {
    float largest = 0;
    for (int32_t unit = 0; unit < input.hidden; ++unit) {
      largest = std::fmax(std::fabs(element(input, token, unit)), largest);
    }
    product.tokens[token] =
        TokenScale::of(product.row_scales[token], product.tail.of_rows[token], largest);
    const float factor = product.tokens[token].factor;
    for (int32_t unit = 0; unit < input.hidden; ++unit) {
      input.bytes_of(unit)[token] =
          E4M3::round(add_term(0.0F, factor, element(input, token, unit)));
    }
  }
}

// Returns one class's bytes for a chunk of tokens, under their common power of two.
std::vector<float> lowered_chunk(const WeightProduct& product, int32_t index, int32_t first) {
  const int32_t end = std::min(first + kChunkTokens, product.tail.rows);
  const uint8_t* biases = product.biases + int64_t{index / kTileClasses} * product.input.pitch;
  std::vector<float> values(end - first);
  for (int32_t place = first; place < round_up(end, kFp8Depth); ++place) {
    const int32_t token = WeightProduct::token_at(place);
    if (token >= end) continue;
    const uint8_t byte = product.tail.bytes_of(token)[place_of_class(index)];
    values[token - first] = widen_e5m2(lower_bytes(byte, biases[place]), 0);
  }
  return values;
}

}  // namespace

void convert_weight(const WeightOperand& weight) {
  for (int32_t class_tile = 0; class_tile < weight.class_tiles(); ++class_tile) {
    for (int32_t column_tile = 0; column_tile < weight.column_tiles(); ++column_tile) {
      convert_block(weight, class_tile, column_tile);
    }
  }
}

void multiply_tail(const InputProduct& product) {
  const Tail& tail = product.tail;
  std::vector<float> values(kTileClasses);
  for (int32_t row = 0; row < tail.rows; ++row) {
    std::vector<float> sums(product.hidden);
    for (int32_t tile = 0; tile < tail.class_tiles(); ++tile) {
      const int32_t first = tile * kTileClasses;
      for (int i = 0; i < kTileClasses; ++i)
        values[i] = widen_e5m2(tail.bytes_of(row)[first + i], 0);
      const float of_tile = tail.of_rows[row].of_tile(tail.exponents_of(tile)[row]);
      for (int32_t unit = 0; unit < product.hidden; ++unit) {
        const float scale = of_tile * product.weight.scales_of(unit / kTileColumns)[tile];
        sums[unit] += dot(values, product.weight, unit, first) * scale;
      }
    }
    store_row(product, row, sums);
  }
}

void multiply_tail(const WeightProduct& product) {
  convert_input(product);
  for (int32_t tile = 0; tile < product.tail.class_tiles(); ++tile) {
    for (int32_t chunk = 0; chunk < product.chunks(); ++chunk) {
      product.choose_biases(tile, chunk, OneThread{});
    }
  }
  for (int32_t index = 0; index < product.tail.classes; ++index) {
    std::vector<float> sums(product.hidden);
    for (int32_t chunk = 0; chunk < product.chunks(); ++chunk) {
      const auto values = lowered_chunk(product, index, chunk * kChunkTokens);
      const float scale = product.chunk_scales[index / kTileClasses * product.chunks() + chunk];
      for (int32_t unit = 0; unit < product.hidden; ++unit) {
        sums[unit] += dot(values, product.input, unit, chunk * kChunkTokens) * scale;
      }
    }
    store_row(product, index, sums);
  }
}

void multiply_tail(const BiasProduct& product) {
  const Tail& tail = product.tail;
  for (int64_t index = 0; index < tail.classes; ++index) {
    float sum = 0;
    for (int32_t row = 0; row < tail.rows; ++row) {
      const uint8_t byte = tail.bytes_of(row)[place_of_class(static_cast<int32_t>(index))];
      sum += product.factor(row, index / kTileClasses) * widen_e5m2(byte, 0);
    }
    product.sums[index * product.columns] += sum;
  }
}

}  // namespace xent::cpu
