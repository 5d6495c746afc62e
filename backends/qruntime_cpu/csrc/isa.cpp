// Chooses the instruction set. This file is compiled for the plainest processor.
#include <stdexcept>

#include "kernels.h"
#include "processor.h"
#include "trial.h"

namespace qruntime {

extern const Kernels kernels_scalar, kernels_neon, kernels_i8mm, kernels_avx2, kernels_avxvnni, kernels_avx512,
    kernels_avx512vnni, kernels_amx;

namespace {

constexpr const char* kRanking[] = {"scalar", "neon", "i8mm", "avx2", "avxvnni", "avx512", "avx512vnni", "amx"};

// An unknown name ranks above all.
size_t rank(const std::string& name) { return std::find(std::begin(kRanking), std::end(kRanking), name) - kRanking; }

// Best first. A matrix unit is tried once, and never touched if the cap rules it out.
std::vector<const Kernels*> kernels_up_to(const std::string& cap) {
  [[maybe_unused]] const Features has = detect_features();
  std::vector<const Kernels*> found;
  const auto allows = [&](const Kernels& kernels) { return rank(kernels.name) <= rank(cap); };
  const auto offer = [&](bool can_run, const Kernels& kernels) {
    if (can_run && allows(kernels)) found.push_back(&kernels);
  };
#if QRUNTIME_BUILT_AMX
  if (has.amx && allows(kernels_amx)) {
    static const bool works = request_amx() && multiplies_alike(kernels_amx, kernels_avx512vnni);
    offer(works, kernels_amx);
  }
#endif
#if QRUNTIME_BUILT_AVX512VNNI
  offer(has.avx512vnni, kernels_avx512vnni);
#endif
#if QRUNTIME_BUILT_AVX512
  offer(has.avx512, kernels_avx512);
#endif
#if QRUNTIME_BUILT_AVXVNNI
  offer(has.avxvnni, kernels_avxvnni);
#endif
#if QRUNTIME_BUILT_AVX2
  offer(has.avx2, kernels_avx2);
#endif
#if QRUNTIME_BUILT_I8MM
  if (has.i8mm && allows(kernels_i8mm)) {
    static const bool works = multiplies_alike(kernels_i8mm, kernels_neon);
    offer(works, kernels_i8mm);
  }
#endif
#if QRUNTIME_BUILT_NEON
  offer(has.neon, kernels_neon);
#endif
#if QRUNTIME_BUILT_SCALAR
  offer(true, kernels_scalar);
#endif
  return found;
}

}  // namespace

std::vector<const Kernels*> supported_kernels() { return kernels_up_to(""); }

const Kernels& choose_kernels(const std::string& cap) {
  if (cap.empty() || rank(cap) < std::size(kRanking)) {
    if (const auto found = kernels_up_to(cap); !found.empty()) return *found.front();
  }
  throw std::invalid_argument("expected scalar, avx2, avxvnni, avx512, avx512vnni, amx, neon or i8mm");
}

}  // namespace qruntime
