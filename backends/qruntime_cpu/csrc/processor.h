// What the processor, and the operating system on it, can run.
#pragma once

namespace qruntime {

struct Features {
  bool neon, i8mm, avx2, avxvnni, avx512, avx512vnni, avx512bf16, amx;
};

Features detect_features();

// Asks the operating system to let this process use AMX's tiles. Without that, their first use is fatal.
bool request_amx();

}  // namespace qruntime
