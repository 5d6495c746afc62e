// This file is compiled for the plainest processor.
#include "processor.h"

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(_WIN32)
#include <windows.h>
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace qruntime {

#if QRUNTIME_EMULATED

Features detect_features() { return {true, true, true, true, true, true, true, true}; }

const bool kStreamsToFirstLevel = true;

#elif defined(__x86_64__)

// Not `__builtin_cpu_supports`: it needs a library that Clang leaves out on Windows, and older ones know few features.
namespace {

struct Leaf {
  unsigned eax, ebx, ecx, edx;
};

// All zeros if the processor has no such leaf.
Leaf cpuid(unsigned leaf, unsigned subleaf = 0) {
  Leaf found = {};
  __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
  return found;
}

template <class... Bit>
bool has_bits(uint32_t word, Bit... bit) {
  return ((word >> bit & 1) && ...);
}

// The registers that the operating system saves when it switches threads.
uint32_t saved_registers() {
  constexpr int kOsXsave = 27;
  uint32_t low = 0, high = 0;
  if (has_bits(cpuid(1).ecx, kOsXsave)) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool is_zen5_or_later() {
  constexpr unsigned kAuth = 0x68747541, kZen5 = 0x1a;  // The start of "AuthenticAMD", and a family.
  const unsigned version = cpuid(1).eax;
  return cpuid(0).ebx == kAuth && (version >> 8 & 0xf) + (version >> 20 & 0xff) >= kZen5;
}

}  // namespace

const bool kStreamsToFirstLevel = is_zen5_or_later();

Features detect_features() {
  constexpr int kXmm = 1, kYmm = 2, kMasks = 5, kZmmHalves = 6, kUpperZmm = 7;  // Saved registers
  constexpr int kTileShapes = 17, kTiles = 18;                                  // The same, for AMX
  constexpr int kFma = 12, kAvx = 28, kF16c = 29;                               // Leaf 1, ecx
  constexpr int kAvx2 = 5, kAvx512F = 16, kDq = 17, kBw = 30, kVl = 31;         // Leaf 7, ebx
  constexpr int kAvx512Vnni = 11;                                               // Leaf 7, ecx
  constexpr int kAmxTile = 24, kAmxInt8 = 25;                                   // Leaf 7, edx
  constexpr int kAvxVnni = 4, kAvx512Bf16 = 5;                                  // Leaf 7.1, eax
  const uint32_t saved = saved_registers();
  const Leaf extended = cpuid(7);
  Features has = {};
  has.avx2 = has_bits(saved, kXmm, kYmm) && has_bits(cpuid(1).ecx, kFma, kAvx, kF16c) && has_bits(extended.ebx, kAvx2);
  has.avxvnni = has.avx2 && extended.eax >= 1 && has_bits(cpuid(7, 1).eax, kAvxVnni);
  has.avx512 =
      has.avx2 && has_bits(saved, kMasks, kZmmHalves, kUpperZmm) && has_bits(extended.ebx, kAvx512F, kDq, kBw, kVl);
  has.avx512vnni = has.avx512 && has_bits(extended.ecx, kAvx512Vnni);
  has.avx512bf16 = has.avx512vnni && extended.eax >= 1 && has_bits(cpuid(7, 1).eax, kAvx512Bf16);
  has.amx = has.avx512vnni && has_bits(saved, kTileShapes, kTiles) && has_bits(extended.edx, kAmxTile, kAmxInt8);
  return has;
}

#else

const bool kStreamsToFirstLevel = false;

Features detect_features() {
  Features has = {};
#if defined(__aarch64__) && defined(__linux__)
  has.neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack.
  has.i8mm = has.neon && getauxval(AT_HWCAP2) & kI8mm;
#elif defined(__aarch64__) && defined(__APPLE__)
  has.neon = true;
#elif defined(__aarch64__) && defined(_WIN32)
  constexpr DWORD kDotProduct = 43;  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which older headers lack.
  has.neon = IsProcessorFeaturePresent(kDotProduct);
#endif
  return has;
}

#endif

bool request_amx() {
#if defined(__x86_64__) && defined(__linux__) && !QRUNTIME_EMULATED
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return QRUNTIME_EMULATED;
#endif
}

}  // namespace qruntime
