// Interprets the scalar steps that assembler.py makes of PTX.
//
// Programs run one at a time. Within one, a thread runs alone until it meets a barrier or a warp-wide instruction.
// That is the least order that PTX promises, so a kernel that lacks a barrier tends to get wrong values here.
// In lockstep, a thread also waits for the others before it stores to global memory.

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <csetjmp>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

// Those from `barrier` on make a thread wait for others.
#define OPERATIONS(X)                                                                                                \
  X(move) X(select) X(convert) X(compare) X(load) X(store) X(generic) X(jump) X(exit) X(trap) X(assert_fail) X(pause)\
  X(add) X(sub) X(mul) X(mul_hi) X(div) X(rem) X(fma) X(neg) X(abs) X(min) X(max) X(copysign)                        \
  X(sqrt) X(rsqrt) X(rcp) X(ex2) X(lg2) X(sin) X(cos) X(tanh)                                                        \
  X(and) X(or) X(xor) X(not) X(shl) X(shr) X(bfe) X(bfi) X(prmt) X(popc) X(clz) X(brev)                              \
  X(barrier) X(warp_barrier) X(shfl_up) X(shfl_down) X(shfl_bfly) X(shfl_idx) X(redux) X(ldmatrix) X(stmatrix)

namespace {

using Word = uint64_t;

#define AS_ENUMERATOR(name) op_##name,
enum Operation : int32_t { OPERATIONS(AS_ENUMERATOR) };
enum Space : int32_t { GLOBAL, SHARED, LOCAL };
enum Flag : int32_t { FLUSH = 1, SATURATE = 2, KEEP_NAN = 4, WHOLE = 8, FINITE = 16, TRANSPOSE = 32 };
enum Slot { TID = 0, CTAID = 1, NCTAID = 4, NTID = 7, LANEID = 8, WARPID = 9 };

constexpr int WARP = 32;
constexpr int ROUNDINGS[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
constexpr int64_t MAX_JUMPS = 100'000'000;  // in one program, before it is taken to hang

struct Type {
  int32_t bits, is_signed, exponent_bits;  // an integer has no exponent
};

struct Step {
  Operation operation;
  Type type, source;
  int32_t flags, rounding;
  int32_t mode;  // the space of an access, the outcomes that a comparison accepts, or a reduction's operation
  int32_t alignment, offset;
  int32_t guard, negated;
  int32_t result, a, b, c, d;  // slots
  int32_t line;
};

struct Launch {
  const Step* steps;
  const Word* slots;  // what each thread starts with: constants, and garbage for the registers
  const uint8_t* local;
  int64_t entry, slot_count, local_bytes, shared_bytes, threads, grid[3];
  int64_t reverse_programs, reverse_threads, lockstep, failed_line;
  char message[512];
};

Word truncate(Word value, int bits) { return bits >= 64 ? value : value & ((Word(1) << bits) - 1); }

Word extend(Word value, Type type) {
  int spare = 64 - type.bits;
  return type.is_signed ? Word(int64_t(value << spare) >> spare) : value << spare >> spare;
}

template <typename To, typename From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// A float of 16 bits or fewer. E4M3 has no infinity, and uses its top exponent for numbers.
struct SmallFloat {
  int mantissa_bits, bias;
  Word sign, nan, largest;

  explicit SmallFloat(Type type)
      : mantissa_bits(type.bits - 1 - type.exponent_bits),
        bias((1 << (type.exponent_bits - 1)) - 1),
        sign(Word(1) << (type.bits - 1)),
        nan(sign - 1),
        largest(type.exponent_bits == 4 ? nan - 1 : nan - (1 << mantissa_bits)) {}

  double decode(Word word) const {
    Word magnitude = word & nan;
    int exponent = std::max<int>(magnitude >> mantissa_bits, 1);
    double value = std::ldexp(magnitude - (Word(exponent - 1) << mantissa_bits), exponent - bias - mantissa_bits);
    if (magnitude > largest) value = truncate(magnitude, mantissa_bits) ? NAN : INFINITY;
    return word & sign ? -value : value;
  }

  Word encode(double value, bool finite) const {
    if (std::isnan(value)) return nan;
    Word magnitude = largest + 1;
    if (std::isfinite(value)) {
      int exponent = std::max(std::ilogb(value), 1 - bias);
      Word units = std::fabs(std::nearbyint(std::ldexp(value, mantissa_bits - exponent)));
      magnitude = std::min(magnitude, (Word(exponent + bias - 1) << mantissa_bits) + units);
      finite |= std::fegetround() == FE_TOWARDZERO;
    }
    return (std::signbit(value) ? sign : 0) | (finite ? std::min(magnitude, largest) : magnitude);
  }
};

float flushed(float value, int flags) {
  return flags & FLUSH && std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value;
}

double decode(Word word, Type type, int flags) {
  if (type.bits == 64) return bit_cast<double>(word);
  if (type.bits == 32) return flushed(bit_cast<float>(uint32_t(word)), flags);
  return SmallFloat(type).decode(word);
}

template <typename Real>
Word encode(Real value, Type type, int flags) {
  if (flags & SATURATE) value = value > 0 ? std::min<Real>(value, 1) : 0;
  if (type.bits == 64) return bit_cast<Word>(double(value));
  if (type.bits == 32) return bit_cast<uint32_t>(flushed(float(value), flags));
  return SmallFloat(type).encode(value, flags & FINITE);
}

// Long doubles hold every 64-bit integer, so the value is rounded once.
Word convert(const Step& step, Word word) {
  Type to = step.type, from = step.source;
  if (!to.exponent_bits && !from.exponent_bits && !(step.flags & SATURATE)) return extend(extend(word, from), to);
  long double value = from.exponent_bits ? (long double)decode(word, from, step.flags)
                      : from.is_signed   ? (long double)int64_t(extend(word, from))
                                         : (long double)extend(word, from);
  if (step.flags & WHOLE) value = std::nearbyint(value);
  if (to.exponent_bits) return encode(value, to, step.flags);
  if (std::isnan(value)) return 0;
  long double limit = std::ldexp(1.0L, to.bits - to.is_signed);
  value = std::clamp(value, to.is_signed ? -limit : 0.0L, limit - 1);
  return to.is_signed ? Word(int64_t(value)) : Word(value);
}

template <typename Number>
int outcome(Number a, Number b) {
  return a < b ? 1 : a == b ? 2 : a > b ? 4 : 8;
}

bool compare(const Step& step, Word a, Word b) {
  Type type = step.type;
  if (type.exponent_bits) return step.mode & outcome(decode(a, type, step.flags), decode(b, type, step.flags));
  a = extend(a, type), b = extend(b, type);
  return step.mode & (type.is_signed ? outcome<int64_t>(a, b) : outcome(a, b));
}

// A double has over twice a float's digits, so rounding through it changes no sum, product, quotient or root.
double real_result(const Step& step, double a, double b, double c) {
  bool nan = step.flags & KEEP_NAN && std::isunordered(a, b);
  switch (step.operation) {
    case op_add: return a + b;
    case op_sub: return a - b;
    case op_mul: return a * b;
    case op_div: return a / b;
    case op_fma: return step.type.bits == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c);
    case op_neg: return -a;
    case op_abs: return std::fabs(a);
    case op_min: return nan ? NAN : std::fmin(a, b);
    case op_max: return nan ? NAN : std::fmax(a, b);
    case op_copysign: return std::copysign(b, a);
    case op_sqrt: return std::sqrt(a);
    case op_rsqrt: return 1 / std::sqrt(a);
    case op_rcp: return 1 / a;
    case op_ex2: return std::exp2(a);
    case op_lg2: return std::log2(a);
    case op_sin: return std::sin(a);
    case op_cos: return std::cos(a);
    case op_tanh: return std::tanh(a);
    default: return NAN;
  }
}

Word extract_bits(Type type, Word value, int start, int length) {
  if (length == 0) return 0;
  if (start >= type.bits) return type.is_signed ? Word(int64_t(value) >> 63) : 0;
  return extend(value >> start, {std::min(length, type.bits - start), type.is_signed, 0});
}

Word insert_bits(Word field, Word into, int start, int length) {
  if (start >= 64) return into;
  Word mask = truncate(~Word(0), length) << start;
  return (into & ~mask) | (field << start & mask);
}

Word permute_bytes(Word bytes, Word selectors) {
  Word result = 0;
  for (int at = 0; at < 4; at++, selectors >>= 4) {
    int8_t byte = bytes >> 8 * (selectors & 7);
    result |= Word(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * at;
  }
  return result;
}

Word reverse_bits(Word value, int bits) {
  Word result = 0;
  for (int at = 0; at < bits; at++) result = result << 1 | (value >> at & 1);
  return result;
}

Word integer_result(Operation operation, Type type, Word a, Word b, Word c = 0, Word d = 0) {
  uint32_t shift = b;
  a = extend(a, type), b = extend(b, type);
  auto wide = [&](Word value) { return type.is_signed ? __int128(int64_t(value)) : __int128(value); };
  switch (operation) {
    case op_add: return a + b;
    case op_sub: return a - b;
    case op_mul: return a * b;
    case op_mul_hi: return (unsigned __int128)wide(a) * wide(b) >> type.bits;
    case op_div: return b ? wide(a) / wide(b) : -1;  // a GPU does not trap, and masked lanes do divide by zero
    case op_rem: return b ? wide(a) % wide(b) : -1;
    case op_neg: return -a;
    case op_abs: return wide(a) < 0 ? -a : a;
    case op_min: return wide(a) < wide(b) ? a : b;
    case op_max: return wide(a) > wide(b) ? a : b;
    case op_and: return a & b;
    case op_or: return a | b;
    case op_xor: return a ^ b;
    case op_not: return ~a;
    case op_shl: return shift < 64 ? a << shift : 0;
    case op_shr: return wide(a) >> std::min(shift, 64u);
    case op_bfe: return extract_bits(type, a, uint8_t(b), uint8_t(c));
    case op_bfi: return insert_bits(a, b, uint8_t(c), uint8_t(d));
    case op_prmt: return permute_bytes(b << 32 | a, c);
    case op_popc: return __builtin_popcountll(a);
    case op_clz: return a ? __builtin_clzll(a) - (64 - type.bits) : type.bits;
    case op_brev: return reverse_bits(a, type.bits);
    default: return 0;
  }
}

Word calculate(const Step& step, const Word* slots) {
  Type type = step.type;
  if (step.operation == op_convert) return convert(step, slots[step.a]);
  if (!type.exponent_bits) {
    Word result = integer_result(step.operation, type, slots[step.a], slots[step.b], slots[step.c], slots[step.d]);
    return extend(result, type);
  }
  auto real = [&](int slot) { return decode(slots[slot], type, step.flags); };
  return encode(real_result(step, real(step.a), real(step.b), real(step.c)), type, step.flags);
}

int shuffle_source(Operation operation, int lane, int operand, int limits) {
  int segment = limits >> 8 & 31, first = lane & segment, bound = first | (limits & 31 & ~segment);
  operand &= 31;
  if (operation == op_shfl_up) return lane - operand >= bound ? lane - operand : lane;
  int source = operation == op_shfl_down   ? lane + operand
               : operation == op_shfl_bfly ? lane ^ operand
                                           : first | (operand & ~segment);
  return source <= bound ? source : lane;
}

struct Thread {
  Word* slots;
  uint8_t* local;
  const Step* at;
};

// A failure leaves by siglongjmp, so nothing below `run` may own a resource.
class Machine {
 public:
  sigjmp_buf escape;

  explicit Machine(Launch& launch)
      : launch(launch),
        slots(launch.threads * launch.slot_count),
        local(launch.threads * launch.local_bytes),
        shared(launch.shared_bytes),
        threads(launch.threads) {
    for (int id = 0; id < launch.threads; id++) {
      Thread& thread = threads[id] = {&slots[id * launch.slot_count], local.data() + id * launch.local_bytes, nullptr};
      std::copy_n(launch.slots, launch.slot_count, thread.slots);
      std::copy_n(launch.local, launch.local_bytes, thread.local);
      std::copy_n(launch.grid, 3, thread.slots + NCTAID);
      thread.slots[TID] = id, thread.slots[NTID] = launch.threads;
      thread.slots[LANEID] = id % WARP, thread.slots[WARPID] = id / WARP;
    }
  }

  void run() {
    const int64_t* grid = launch.grid;
    int64_t count = grid[0] * grid[1] * grid[2];
    for (int64_t turn = 0; turn < count; turn++) {
      int64_t program = launch.reverse_programs ? count - 1 - turn : turn;
      int64_t position[] = {program % grid[0], program / grid[0] % grid[1], program / grid[0] / grid[1]};
      for (Thread& thread : threads) {
        std::copy_n(position, 3, thread.slots + CTAID);
        thread.at = launch.steps + launch.entry;
      }
      run_program();
    }
  }

  template <typename... Values>
  [[noreturn]] void fail(const char* format, Values... values) {
    std::snprintf(launch.message, sizeof launch.message, format, values...);
    launch.failed_line = current->at->line;
    siglongjmp(escape, 1);
  }

 private:
  Launch& launch;
  std::vector<Word> slots;
  std::vector<uint8_t> local, shared;
  std::vector<Thread> threads;
  Thread* volatile current = nullptr;
  int64_t jumps = 0;

  int in_order(int turn, int count) const { return launch.reverse_threads ? count - 1 - turn : turn; }

  void run_program() {
    std::fill(shared.begin(), shared.end(), 0xFF);
    jumps = 0;
    int warps = launch.threads / WARP;
    do {
      for (int turn = 0; turn < warps; turn++) run_warp(&threads[in_order(turn, warps) * WARP]);
    } while (release(op_pause) || release(op_barrier));
  }

  bool release(Operation awaited) {
    bool any = false;
    for (Thread& thread : threads) {
      if (thread.at->operation == awaited) thread.at++, any = true;
    }
    return any;
  }

  // Until each lane has ended or waits for the other warps.
  void run_warp(Thread* lanes) {
    while (true) {
      for (int turn = 0; turn < WARP; turn++) run_thread(lanes[in_order(turn, WARP)]);
      auto waits_for_warp = [](const Thread& lane) { return lane.at->operation > op_barrier; };
      auto is_paused = [](const Thread& lane) { return lane.at->operation == op_pause; };
      if (std::none_of(lanes, lanes + WARP, waits_for_warp) || std::any_of(lanes, lanes + WARP, is_paused)) return;
      if (std::any_of(lanes, lanes + WARP, [&](const Thread& lane) { return lane.at != lanes->at; })) {
        fail("%s", "the lanes of a warp wait at different instructions");
      }
      exchange(*lanes->at, lanes);
      for (int lane = 0; lane < WARP; lane++) lanes[lane].at++;
    }
  }

  void run_thread(Thread& thread) {
    current = &thread;
    Word* slots = thread.slots;
    for (;; thread.at++) {
      const Step& step = *thread.at;
      if (int(slots[step.guard] & 1) == step.negated) continue;
      if (step.operation == op_exit || step.operation >= op_barrier) return;
      Word &result = slots[step.result], a = slots[step.a], b = slots[step.b];
      switch (step.operation) {
        case op_move: result = a; break;
        case op_select: result = slots[step.c] & 1 ? a : b; break;
        case op_compare: result = compare(step, a, b); break;
        case op_generic: result = Word(step.mode == SHARED ? shared.data() : thread.local); break;
        case op_store: std::memcpy(locate(step, thread, a), &b, step.type.bits / 8); break;
        case op_load:
          std::memcpy(&b, locate(step, thread, a), step.type.bits / 8);
          result = extend(b, step.type);
          break;
        case op_jump:
          if (++jumps > MAX_JUMPS) fail("%s", "a loop does not end");
          thread.at = launch.steps + a - 1;
          break;
        case op_pause:
          if (launch.lockstep) return;
          break;
        case op_trap: fail("%s", "trap");
        case op_assert_fail: fail("device-side assertion: %s", reinterpret_cast<const char*>(a));
        default:
          if (step.rounding) std::fesetround(ROUNDINGS[step.rounding]);
          result = calculate(step, slots);
          if (step.rounding) std::fesetround(FE_TONEAREST);
      }
    }
  }

  uint8_t* locate(const Step& step, const Thread& thread, Word base) {
    Word address = truncate(base + step.offset, step.mode == GLOBAL ? 64 : 32);
    if (address % step.alignment) fail("misaligned address %#lx for %d bytes", address, step.alignment);
    if (step.mode == GLOBAL) return reinterpret_cast<uint8_t*>(address);
    bool is_shared = step.mode == SHARED;
    if (int64_t(address) + step.alignment > (is_shared ? launch.shared_bytes : launch.local_bytes)) {
      fail("address %#lx is outside %s memory", address, is_shared ? "shared" : "local");
    }
    return (is_shared ? shared.data() : thread.local) + address;
  }

  void exchange(const Step& step, Thread* lanes) {
    if (step.operation == op_warp_barrier) return;
    Word results[WARP];
    for (int lane = 0; lane < WARP; lane++) {
      const Word* slots = lanes[lane].slots;
      switch (step.operation) {
        case op_redux: results[lane] = reduce(step, lanes, slots[step.b] | Word(1) << lane); break;
        case op_ldmatrix:
          results[lane] = *element(step, lanes, lane, 0) | Word(*element(step, lanes, lane, 1)) << 16;
          break;
        case op_stmatrix:
          for (int half : {0, 1}) *element(step, lanes, lane, half) = slots[step.c] >> 16 * half;
          break;
        default:
          results[lane] = lanes[shuffle_source(step.operation, lane, slots[step.b], slots[step.c])].slots[step.a];
      }
    }
    if (step.operation == op_stmatrix) return;
    for (int lane = 0; lane < WARP; lane++) lanes[lane].slots[step.result] = results[lane];
  }

  static Word reduce(const Step& step, const Thread* lanes, uint32_t members) {
    Word total = lanes[__builtin_ctz(members)].slots[step.a];
    while (members &= members - 1) {
      total = integer_result(Operation(step.mode), step.type, total, lanes[__builtin_ctz(members)].slots[step.a]);
    }
    return total;
  }

  // Matrix `b` is 8 by 8. Eight lanes give the addresses of its rows, and each lane holds two neighbours.
  uint16_t* element(const Step& step, const Thread* lanes, int lane, int half) {
    int row = lane / 4, column = lane % 4 * 2 + half;
    if (step.flags & TRANSPOSE) std::swap(row, column);
    const Thread& owner = lanes[8 * lanes->slots[step.b] + row];
    return reinterpret_cast<uint16_t*>(locate(step, owner, owner.slots[step.a])) + column;
  }
};

Machine* running;

void on_fault(int, siginfo_t* fault, void*) { running->fail("illegal address %p", fault->si_addr); }

}  // namespace

#define AS_TEXT(name) #name " "
extern "C" const char* operations() { return OPERATIONS(AS_TEXT); }

// Leaves a message in `launch` if the kernel fails.
extern "C" void run(Launch* launch) {
  Machine machine(*launch);
  running = &machine;
  struct sigaction handler = {}, old_segv, old_bus;
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &old_segv);
  sigaction(SIGBUS, &handler, &old_bus);
  if (!sigsetjmp(machine.escape, 1)) machine.run();
  sigaction(SIGSEGV, &old_segv, nullptr);
  sigaction(SIGBUS, &old_bus, nullptr);
}
