// What the processor, and the operating system on it, can run.
#pragma once

namespace qruntime {

struct Features {
  bool neon, avx2, avxvnni, avx512, avx512vnni;
};

Features detect_features();

}  // namespace qruntime
