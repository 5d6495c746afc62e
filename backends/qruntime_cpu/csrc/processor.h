// What the processor, and the operating system on it, can run.
#pragma once

namespace qruntime {

struct Features {
  bool neon, i8mm, avx2, avxvnni, avx512, avx512vnni, avx512bf16, amx;
};

Features detect_features();

// Whether weights stream faster when they are prefetched into the first-level cache than into the second. On Zen 5,
// that is by a third. Zen 4 is slower by as much.
extern const bool kStreamsToFirstLevel;

// Asks the operating system to let this process use AMX's tiles. Without that, their first use is fatal.
bool request_amx();

}  // namespace qruntime
