// Rust's standard library, and so safetensors and tokenizers, takes its random bytes from here. Wine 8 lacks the
// library.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) { return RtlGenRandom(bytes, (ULONG)count); }
