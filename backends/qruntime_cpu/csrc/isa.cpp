// Chooses the instruction set. This file is compiled for the plainest processor.
#include <stdexcept>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace qruntime {

extern const Kernels kernels_scalar, kernels_neon, kernels_avx2, kernels_avxvnni, kernels_avx512, kernels_avx512vnni;

namespace {

struct Features {
  bool neon, avx2, avxvnni, avx512, avx512vnni;
};

Features detect() {
  Features has = {};
#if QRUNTIME_EMULATED
  has = {true, true, true, true, true};
#elif defined(__x86_64__)
  // The builtin also asks whether the operating system saves the registers. Not all compilers know F16C or AVX-VNNI.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
  has.avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avxvnni = has.avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  has.avx512vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  has.neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  has.neon = true;
#endif
  return has;
}

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  [[maybe_unused]] const Features has = detect();
  std::vector<const Kernels*> found;
#if QRUNTIME_BUILT_AVX512VNNI
  if (has.avx512vnni) found.push_back(&kernels_avx512vnni);
#endif
#if QRUNTIME_BUILT_AVX512
  if (has.avx512) found.push_back(&kernels_avx512);
#endif
#if QRUNTIME_BUILT_AVXVNNI
  if (has.avxvnni) found.push_back(&kernels_avxvnni);
#endif
#if QRUNTIME_BUILT_AVX2
  if (has.avx2) found.push_back(&kernels_avx2);
#endif
#if QRUNTIME_BUILT_NEON
  if (has.neon) found.push_back(&kernels_neon);
#endif
#if QRUNTIME_BUILT_SCALAR
  found.push_back(&kernels_scalar);
#endif
  return found;
}

const Kernels& choose_kernels(const std::string& cap) {
  static const std::vector<std::string> kRanking = {"scalar", "neon", "avx2", "avxvnni", "avx512", "avx512vnni"};
  const auto rank = [](const std::string& name) { return std::find(kRanking.begin(), kRanking.end(), name); };
  if (cap.empty() || rank(cap) != kRanking.end()) {
    for (const Kernels* kernels : supported_kernels()) {
      if (rank(kernels->name) <= rank(cap)) return *kernels;
    }
  }
  throw std::invalid_argument("expected scalar, avx2, avxvnni, avx512, avx512vnni or neon");
}

}  // namespace qruntime
