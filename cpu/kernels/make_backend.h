// Compiles the kernels for one instruction set. Only that set's own file includes this.
//
// `Isa` supplies the float vector `Vec`, the tile sizes and the integer steps;
// cpu/isa/avx512_vnni.cpp describes each. It must be a type that no other file uses, as must Vec,
// so that the linker never swaps one instruction set's copy of a template for another's.
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/broadcast_panel.h"
#include "cpu/kernels/conv.h"
#include "cpu/kernels/dot.h"
#include "cpu/kernels/low_bit_dot.h"
#include "cpu/kernels/packed.h"
#include "cpu/kernels/probes.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/scaled_dot_product.h"
#include "cpu/kernels/windows.h"

namespace int8::cpu {

template <class Isa>
void use_integer_kernels(Backend& backend) {
  backend.dot = {Isa::kMaxDotTokens, Isa::kMaxWideDotTokens, prepare_dot<Isa>, dot<Isa>};
  backend.multiply_in_registers = multiply_in_registers<Isa>;
  if constexpr (Isa::kPanelTokens > 0) {
    backend.panel = panel_kernels<BroadcastPanel<Isa>>(Isa::kMaxWideDotTokens);
  }
  if constexpr (Isa::kPackedTokens > 0) backend.packed = packed_kernels<Isa>();
  if constexpr (Isa::kInt8AttentionRows > 0) {
    backend.int8_attention = {Int8Attention<Isa>::prepare, Int8Attention<Isa>::attend};
  }
}

template <class Isa>
Backend make_backend(const LowBitKernels& low_bits) {
  using V = typename Isa::Vec;
  Backend backend = {};
  use_integer_kernels<Isa>(backend);
  backend.low_bits = low_bits;
  backend.load_row = load_row<V>;
  backend.modulate = modulate<V>;
  backend.find_scale = find_scale<V>;
  backend.encode = encode<V>;
  backend.dither = dither<V>;
  backend.decode_row = decode_row<V>;
  backend.float_dot = float_dot<Isa>;
  backend.append_key_value = append_key_value<V>;
  backend.attend = attend<V>;
  backend.attend_query = attend_query<V>;
  backend.float_attention = {FloatAttention<Isa>::prepare, FloatAttention<Isa>::attend};
  backend.attend_window = attend_window<Isa>;
  backend.conv_columns = Isa::kConvVectors * kLanes;
  backend.conv = conv<Isa>;
  backend.read_memory = read_memory<V>;
  backend.multiply_floats = multiply_floats<Isa>;
  return backend;
}

}  // namespace int8::cpu
