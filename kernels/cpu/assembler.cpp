#include "kernels/cpu/assembler.h"

#ifdef __x86_64__
#include <xbyak/xbyak.h>

#include <algorithm>
#include <bit>
#include <bitset>
#include <cstring>
#include <functional>
#include <map>
#include <utility>

#include "base/error.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/cpu/vectors.h"

namespace meshwright {
namespace {

using Loop = Pointwise::Loop;
using Xbyak::Ymm;
using Xbyak::Zmm;

constexpr int kVectorBytes = 64;
// The others are for what lies within one term.
constexpr int kRegistersForTiles = 27;
// A term waits for the one before it, so each is done for several vectors in a row.
constexpr int kMostWays = 4;
// VCMPPS's predicates. Only kUnequal and kUnordered hold for NaN.
constexpr uint8_t kEqual = 0, kUnordered = 3, kUnequal = 4, kLess = 17, kLessOrEqual = 18, kGreaterOrEqual = 29;

// As the interpreter's loops call it.
template <Opcode kOpcode>
[[gnu::target("avx512f")]] Sixteen library_function(Sixteen a, Sixteen b) {
  const auto x = std::bit_cast<std::array<float, Routine::kLanes>>(a);
  const auto y = std::bit_cast<std::array<float, Routine::kLanes>>(b);
  std::array<float, Routine::kLanes> result{};
#pragma omp simd
  for (int64_t lane = 0; lane < Routine::kLanes; ++lane) {
    if constexpr (kOpcode == Opcode::kExp) result[lane] = std::exp(x[lane]);
    if constexpr (kOpcode == Opcode::kLog) result[lane] = std::log(x[lane]);
    if constexpr (kOpcode == Opcode::kTanh) result[lane] = std::tanh(x[lane]);
    if constexpr (kOpcode == Opcode::kErf) result[lane] = std::erf(x[lane]);
    if constexpr (kOpcode == Opcode::kPower) result[lane] = std::pow(x[lane], y[lane]);
  }
  Sixteen lanes;
  std::memcpy(&lanes, result.data(), sizeof lanes);
  return lanes;
}

using Function = Sixteen (*)(Sixteen, Sixteen);

Function function_for(Opcode opcode) {
  using enum Opcode;
  if (opcode == kExp) return library_function<kExp>;
  if (opcode == kLog) return library_function<kLog>;
  if (opcode == kTanh) return library_function<kTanh>;
  if (opcode == kErf) return library_function<kErf>;
  return opcode == kPower ? library_function<kPower> : nullptr;
}

// What stays the same throughout a call is in registers that the library's functions preserve. The stack's frame has a
// vector for each slot, one for each register to wait in during such a function, and then two words.
class Assembler final : public Routine, private Xbyak::CodeGenerator {
 public:
  Assembler(const Pointwise::Program& program, const Signature& signature)
      : CodeGenerator(Xbyak::DEFAULT_MAX_CODE_SIZE, Xbyak::AutoGrow),
        program_(program),
        signature_(signature),
        ways_(ways_for(program, signature)) {
    setDefaultJmpNEAR(true);
    enter();
    for (const Loop& loop : program.once) emit(loop, {}, 1);
    emit_rows();
    leave();
    for (auto& [bits, label] : constants_) L(label), dd(bits);
    readyRE();
  }

  static bool is_row_sum(const Operand& operand) { return operand.dtype == DType::kFloat64 && !operand.moves; }

  // 0 if the registers do not suffice.
  static int ways_for(const Pointwise::Program& program, const Signature& signature) {
    const int room = kRegistersForTiles - 2 * static_cast<int>(std::ranges::count_if(signature.operands, is_row_sum));
    return room < 0 ? 0 : std::min(room / std::max(program.tiles, 1), kMostWays);
  }

  void run(Cursor* cursors, const double* numbers, int64_t length, int64_t rows) const override {
    getCode<void (*)(Cursor*, const double*, int64_t, int64_t)>()(cursors, numbers, length, rows);
  }

 private:
  using Live = std::bitset<kRegistersForTiles>;  // By tile.
  struct Registers {
    Zmm out, a, b, c;
  };

  Xbyak::RegExp vector_at(int index) const { return rsp + static_cast<size_t>(index) * kVectorBytes; }
  Xbyak::RegExp shelter_of(int number) const { return vector_at(program_.slots + number); }
  Xbyak::Address callers_stack() const { return qword[shelter_of(kRegistersForTiles)]; }
  Xbyak::Address tail_mask() const { return word[shelter_of(kRegistersForTiles) + 8]; }
  Xbyak::RegRip constant(uint32_t bits) { return rip + constants_[bits]; }
  Xbyak::RegRip one() { return constant(std::bit_cast<uint32_t>(1.0F)); }

  void enter() {
    for (const Xbyak::Reg64& kept : {cursors_, numbers_, length_, rows_, index_}) push(kept);
    mov(cursors_, rdi), mov(numbers_, rsi), mov(length_, rdx), mov(rows_, rcx);
    mov(rax, rsp);
    sub(rsp, (program_.slots + kRegistersForTiles + 1) * kVectorBytes);
    and_(rsp, -kVectorBytes);
    mov(callers_stack(), rax);
    mov(ecx, edx), and_(ecx, kLanes - 1);
    mov(eax, 1), shl(eax, cl), dec(eax), mov(tail_mask(), ax);
  }

  void leave() {
    mov(rsp, callers_stack());
    for (const Xbyak::Reg64& kept : {index_, rows_, length_, numbers_, cursors_}) pop(kept);
    vzeroupper();
    ret();
  }

  void emit_rows() {
    Xbyak::Label row, done;
    L(row);
    for (int number = first_lanes_; number < registers_; ++number) vpxord(Zmm(number), Zmm(number), Zmm(number));
    xor_(index_, index_);
    if (ways_ > 1) emit_whole_vectors(ways_);
    emit_whole_vectors(1);
    cmp(index_, length_), je(done);
    is_tail_ = true;
    kmovw(k1, tail_mask());
    emit_vectors(1);
    L(done);
    int lanes = first_lanes_;
    for (size_t operand = 0; operand < signature_.operands.size(); ++operand) {
      if (is_row_sum(signature_.operands[operand])) finish_row_sum(operand, std::exchange(lanes, lanes + 2));
      mov(rax, ptr[cursors_ + operand * sizeof(Cursor) + offsetof(Cursor, step)]);
      add(ptr[cursors_ + operand * sizeof(Cursor)], rax);
    }
    dec(rows_), jnz(row);
  }

  void emit_whole_vectors(int ways) {
    Xbyak::Label again, test;
    jmp(test);
    L(again);
    emit_vectors(ways);
    add(index_, ways * kLanes);
    L(test);
    lea(rax, ptr[index_ + ways * kLanes]), cmp(rax, length_), jle(again);
  }

  // By loop: the tiles that are still needed after it, but for its result.
  std::vector<Live> find_live() const {
    Live live;
    auto need = [&](int slot) { is_uniform(slot) ? void() : void(live.set(slot)); };
    std::ranges::for_each(program_.results, need);
    std::vector<Live> after(program_.each_tile.size());
    for (size_t index = after.size(); index-- > 0;) {
      const Loop& loop = program_.each_tile[index];
      after[index] = live.reset(loop.result);
      std::ranges::for_each(std::span(loop.term.operands).first(loop.arity()), need);
    }
    return after;
  }

  void emit_vectors(int ways) {
    const std::vector<Live> live = find_live();
    for (size_t index = 0; index < live.size(); ++index) emit(program_.each_tile[index], live[index], ways);
    // Only now, as an output may be the memory of an input.
    size_t operand = signature_.inputs;
    int lanes = first_lanes_;
    for (const int result : program_.results) {
      const Operand& kind = signature_.operands[operand];
      fetch(result, 0);
      for (int way = 0; way < ways; ++way) {
        const Zmm value = register_of(result, way, 0);
        if (is_row_sum(kind)) {
          add_to_lanes(value, lanes);
        } else if (kind.dtype == DType::kFloat64) {
          add_to_totals(value, element_of(operand, way));
        } else {
          store(value, kind.dtype, is_bfloat16_[result], element_of(operand, way));
        }
      }
      lanes += is_row_sum(kind) ? 2 : 0;
      ++operand;
    }
  }

  bool is_uniform(int slot) const { return slot >= program_.tiles; }
  // A uniform term has a register only while it is used, by its place among the operands and the result.
  Zmm register_of(int slot, int way, int place) const {
    return Zmm(is_uniform(slot) ? kRegistersForTiles + place : slot * ways_ + way);
  }
  void fetch(int slot, int place) {
    if (is_uniform(slot)) vmovaps(register_of(slot, 0, place), ptr[vector_at(slot)]);
  }
  Xbyak::Address home_of(int slot, int way) const {
    return ptr[is_uniform(slot) ? vector_at(slot) : shelter_of(slot * ways_ + way)];
  }

  // The ways must come in order.
  Xbyak::RegExp element_of(size_t operand, int way) {
    const auto [dtype, moves] = signature_.operands[operand];
    if (way == 0) mov(rax, ptr[cursors_ + operand * sizeof(Cursor)]);
    const int64_t bytes = item_size(dtype);
    return moves ? rax + index_ * static_cast<int>(bytes) + way * kLanes * bytes : Xbyak::RegExp(rax);
  }

  template <class Register>
  Register loaded(const Register& vector, const Xbyak::Opmask& mask) const {
    return is_tail_ ? vector | mask | T_z : vector;
  }
  Xbyak::Address stored(const Xbyak::RegExp& at, const Xbyak::Opmask& mask) const {
    return is_tail_ ? ptr[at] | mask : ptr[at];
  }

  void load(const Zmm& out, size_t input, int way) {
    const auto [dtype, moves] = signature_.operands[input];
    const Xbyak::Address from = ptr[element_of(input, way)];
    if (dtype == DType::kFloat32) return moves ? vmovups(loaded(out, k1), from) : vbroadcastss(out, from);
    const Ymm half(out.getIdx());
    if (!moves) item_size(dtype) == 1 ? vpbroadcastb(half, from) : vpbroadcastw(half, from);
    const Xbyak::Xmm quarter(out.getIdx());
    const Xbyak::Operand& repeated = item_size(dtype) == 1 ? quarter : half;
    const Xbyak::Operand& source = moves ? from : repeated;
    if (dtype == DType::kFloat16) return vcvtph2ps(loaded(out, k1), source);
    if (dtype == DType::kBFloat16) return vpmovzxwd(loaded(out, k1), source), vpslld(out, out, 16);
    vpmovzxbd(loaded(out, k1), source), vcvtdq2ps(out, out);
  }

  void store(const Zmm& value, DType dtype, bool is_bfloat16, const Xbyak::RegExp& to) {
    const Ymm half(spare_.getIdx());
    if (dtype == DType::kFloat32) return vmovups(stored(to, k1), value);
    if (dtype == DType::kFloat16) {
      vcvtps2ph(half, value, 0);
    } else if (dtype == DType::kBFloat16) {
      if (!is_bfloat16) round_to_bfloat16(spare_, value, false);
      vpsrld(spare_, is_bfloat16 ? value : spare_, 16), vpmovdw(half, spare_);
    } else {
      return vcvttps2dq(spare_, value), vpmovdb(stored(to, k1), spare_);
    }
    vmovdqu16(stored(to, k1), half);
  }

  // The processor's own instruction would flush small numbers to zero.
  void round_to_bfloat16(const Zmm& out, const Zmm& a, bool clears_the_rest) {
    vptestmd(k2, a, ptr_b[constant(0x10000)]);
    vcmpps(k3, a, a, kUnordered);
    vpaddd(spare_, a, ptr_b[constant(0x7fff)]);
    vpaddd(spare_ | k2, a, ptr_b[constant(0x8000)]);
    if (clears_the_rest) vpandd(out, spare_, ptr_b[constant(0xffff0000)]);
    vbroadcastss(out | k3, ptr[constant(0x7fc00000)]);
  }

  // Gives `use` each half of the value as doubles in the spare register, and its lanes' mask.
  void for_each_half(const Zmm& value, const std::function<void(int, const Xbyak::Opmask&)>& use) {
    vcvtps2pd(spare_, Ymm(value.getIdx()));
    use(0, k1);
    vextractf64x4(Ymm(spare_.getIdx()), value, 1), vcvtps2pd(spare_, Ymm(spare_.getIdx()));
    if (is_tail_) kshiftrw(k2, k1, kLanes / 2);
    use(1, k2);
  }

  void add_to_totals(const Zmm& value, const Xbyak::RegExp& totals) {
    for_each_half(value, [&](int half, const Xbyak::Opmask& mask) {
      const Xbyak::RegExp at = totals + static_cast<size_t>(half) * kVectorBytes;
      vaddpd(loaded(spare_, mask), spare_, ptr[at]);
      vmovupd(stored(at, mask), spare_);
    });
  }

  void add_to_lanes(const Zmm& value, int first) {
    for_each_half(value, [&](int half, const Xbyak::Opmask& mask) {
      const Zmm lanes(first + half);
      vaddpd(is_tail_ ? lanes | mask : lanes, lanes, spare_);
    });
  }

  void finish_row_sum(size_t operand, int first) {
    const int spare = spare_.getIdx();
    using Xbyak::Xmm;
    vaddpd(Zmm(first), Zmm(first), Zmm(first + 1));
    vextractf64x4(Ymm(spare), Zmm(first), 1), vaddpd(Ymm(first), Ymm(first), Ymm(spare));
    vextractf32x4(Xmm(spare), Ymm(first), 1), vaddpd(Xmm(first), Xmm(first), Xmm(spare));
    vunpckhpd(Xmm(spare), Xmm(first), Xmm(first)), vaddsd(Xmm(first), Xmm(first), Xmm(spare));
    const Xbyak::Address total = ptr[element_of(operand, 0)];
    vaddsd(Xmm(first), Xmm(first), total), vmovsd(total, Xmm(first));
  }

  void call_library(Function function, const Loop& loop, const Live& live, int ways) {
    auto move = [&](const Live& tiles, bool back) {
      for (int number = 0; number < registers_; ++number) {
        if (number < first_lanes_ && (!tiles[number / ways_] || number % ways_ >= ways)) continue;
        back ? vmovaps(Zmm(number), ptr[shelter_of(number)]) : vmovaps(ptr[shelter_of(number)], Zmm(number));
      }
    };
    auto with = [&](Live tiles, int slot) { return is_uniform(slot) ? tiles : tiles.set(slot); };
    const int first = loop.term.operands[0];
    const int last = loop.term.operands.at(loop.arity() - 1);
    move(with(with(live, first), last), false);
    for (int way = 0; way < ways; ++way) {
      vmovaps(zmm0, home_of(first, way));
      if (loop.arity() > 1) vmovaps(zmm1, home_of(last, way));
      mov(rax, reinterpret_cast<uintptr_t>(function)), call(rax);
      vmovaps(home_of(loop.result, way), zmm0);
    }
    move(with(live, loop.result), true);
    if (is_tail_) kmovw(k1, tail_mask());
  }

  void invert(const Zmm& out) { vbroadcastss(spare_, ptr[one()]), vdivps(out, spare_, out); }

  // For the exponents that need no library. They go on at `done`.
  void emit_simple_powers(const Loop& loop, int ways, const Xbyak::Label& done) {
    auto shortcut = [&](float exponent, const std::function<void(const Zmm&, const Zmm&)>& instructions) {
      Xbyak::Label other;
      cmp(dword[vector_at(loop.term.operands[1])], std::bit_cast<uint32_t>(exponent)), jne(other);
      for_each_way(loop, ways, [&](const Registers& of, int) { instructions(of.out, of.a); });
      jmp(done);
      L(other);
    };
    shortcut(2, [&](auto& out, auto& a) { vmulps(out, a, a); });
    shortcut(3, [&](auto& out, auto& a) { vmulps(spare_, a, a), vmulps(out, spare_, a); });
    shortcut(1, [&](auto& out, auto& a) { vmovaps(out, a); });
    shortcut(-0.5, [&](auto& out, auto& a) { vsqrtps(out, a), invert(out); });
    shortcut(0.5, [&](auto& out, auto& a) { vsqrtps(out, a); });
    shortcut(-1, [&](auto& out, auto& a) { vmovaps(out, a), invert(out); });
    shortcut(-2, [&](auto& out, auto& a) { vmulps(out, a, a), invert(out); });
  }

  void extreme(const Zmm& out, const Zmm& a, const Zmm& b, uint8_t wins) {
    vcmpps(k2, a, b, wins), vcmpps(k3, a, a, kUnordered), korw(k2, k2, k3);
    vblendmps(out | k2, b, a);
  }

  void compare(const Zmm& out, const Zmm& a, const Zmm& b, uint8_t predicate) {
    vcmpps(k2, a, b, predicate), vbroadcastss(out | k2 | T_z, ptr[one()]);
  }

  void round(const Zmm& out, const Zmm& a, DType dtype, bool is_bfloat16) {
    const Ymm half(spare_.getIdx());
    if (dtype == DType::kFloat16) return vcvtps2ph(half, a, 0), vcvtph2ps(out, half);
    dtype == DType::kBFloat16 && !is_bfloat16 ? round_to_bfloat16(out, a, true) : vmovaps(out, a);
  }

  void for_each_way(const Loop& loop, int ways, const std::function<void(const Registers&, int way)>& instructions) {
    const std::array<int, 3>& operands = loop.term.operands;
    for (int place = 0; place < loop.arity(); ++place) fetch(operands.at(place), place);
    for (int way = 0; way < ways; ++way) {
      auto operand = [&](int place) {
        return place < loop.arity() ? register_of(operands.at(place), way, place) : Zmm();
      };
      instructions({register_of(loop.result, way, 3), operand(0), operand(1), operand(2)}, way);
    }
    if (is_uniform(loop.result)) vmovaps(home_of(loop.result, 0), register_of(loop.result, 0, 3));
  }

  void emit(const Loop& loop, const Live& live, int ways) {
    const auto& [opcode, operands] = loop.term;
    if (const Function function = function_for(opcode)) {
      Xbyak::Label done;
      if (opcode == Opcode::kPower && is_uniform(operands[1])) emit_simple_powers(loop, ways, done);
      call_library(function, loop, live, ways);
      L(done);
    } else {
      for_each_way(loop, ways, [&](const Registers& registers, int way) { compute(loop, registers, way); });
    }
    is_bfloat16_[loop.result] = opcode == Opcode::kRound && static_cast<DType>(operands[1]) == DType::kBFloat16;
  }

  // `out` may be one of the operands.
  void compute(const Loop& loop, const Registers& registers, int way) {
    const auto& [out, a, b, c] = registers;
    const auto& [opcode, operands] = loop.term;
    if (loop.product != Loop::Product::kNone) {
      vmulps(spare_, b, c);
      return loop.product == Loop::Product::kAdded ? vaddps(out, a, spare_) : vsubps(out, a, spare_);
    }
    const Xbyak::Xmm first(out.getIdx());
    switch (opcode) {
      case Opcode::kInput:
        return load(out, operands[0], way);
      case Opcode::kNumber:
        return vcvtsd2ss(first, first, qword[numbers_ + operands[0] * sizeof(double)]), vbroadcastss(out, first);
      case Opcode::kRound:
        return round(out, a, static_cast<DType>(operands[1]), is_bfloat16_[operands[0]]);
      case Opcode::kNegate:
        return vpxord(out, a, ptr_b[constant(0x80000000)]);
      case Opcode::kAbs:
        return vpandd(out, a, ptr_b[constant(0x7fffffff)]);
      case Opcode::kSqrt:
        return vsqrtps(out, a);
      case Opcode::kAdd:
        return vaddps(out, a, b);
      case Opcode::kSubtract:
        return vsubps(out, a, b);
      case Opcode::kMultiply:
        return vmulps(out, a, b);
      case Opcode::kDivide:
        return vdivps(out, a, b);
      case Opcode::kMaximum:
        return extreme(out, a, b, kGreaterOrEqual);
      case Opcode::kMinimum:
        return extreme(out, a, b, kLessOrEqual);
      case Opcode::kLess:
        return compare(out, a, b, kLess);
      case Opcode::kLessOrEqual:
        return compare(out, a, b, kLessOrEqual);
      case Opcode::kEqual:
        return compare(out, a, b, kEqual);
      case Opcode::kMultiplyAdd:
        return vmovaps(spare_, c), vfmadd231ps(spare_, a, b), vmovaps(out, spare_);
      case Opcode::kSelect:
        return vcmpps(k2, a, ptr_b[constant(0)], kUnequal), vblendmps(out | k2, c, b);
      default:
        fail("a formula has a term without an instruction");
    }
  }

  // These are needed only while it assembles.
  const Pointwise::Program& program_;
  const Signature& signature_;
  const int ways_;
  // The registers are the tiles' ways, and then two of lanes for each sum along rows.
  const int first_lanes_ = program_.tiles * ways_;
  const int registers_ = first_lanes_ + 2 * static_cast<int>(std::ranges::count_if(signature_.operands, is_row_sum));
  std::vector<bool> is_bfloat16_ = std::vector<bool>(program_.slots);
  std::map<uint32_t, Xbyak::Label> constants_;
  bool is_tail_ = false;  // Then k1 has the lanes that count.

  const Xbyak::Reg64 cursors_ = rbx, numbers_ = rbp, length_ = r12, rows_ = r13, index_ = r14;
  const Zmm spare_ = zmm31;
};

}  // namespace

std::unique_ptr<Routine> Routine::assemble(const Pointwise::Program& program, const Signature& signature) {
  const bool has_instructions =
      __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (!has_instructions || Assembler::ways_for(program, signature) == 0) return nullptr;
  return std::make_unique<Assembler>(program, signature);
}

}  // namespace meshwright
#else
std::unique_ptr<meshwright::Routine> meshwright::Routine::assemble(const Pointwise::Program&, const Signature&) {
  return nullptr;
}
#endif
