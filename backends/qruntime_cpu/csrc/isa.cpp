// Chooses the instruction set. This file is compiled for the plainest processor.
#include <stdexcept>

#include "kernels.h"
#include "processor.h"

namespace qruntime {

extern const Kernels kernels_scalar, kernels_neon, kernels_avx2, kernels_avxvnni, kernels_avx512, kernels_avx512vnni;

std::vector<const Kernels*> supported_kernels() {
  [[maybe_unused]] const Features has = detect_features();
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
