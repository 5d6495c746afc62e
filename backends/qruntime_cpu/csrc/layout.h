// Moves codes and scales between the canonical layout and panels.
#pragma once

#include "encoding.h"

namespace qruntime {

// Between one code to a byte and a canonical bit stream, which has the first code in its lowest bits.
void pack_bits(const uint8_t* codes, int64_t count, int bits, uint8_t* stream);
void unpack_bits(const uint8_t* stream, int64_t count, int bits, uint8_t* codes);

// One of the two is in panels, and the other is canonical. Scales are copied only if they are in panels too.
void change_layout(const Weight& from, const WritableWeight& to);

}  // namespace qruntime
