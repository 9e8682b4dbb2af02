// What this CPU and its operating system offer. Each function returns what is missing, or null.
#pragma once

namespace int8::cpu {

const char* lacks_avx2();
const char* lacks_avx_vnni();
const char* lacks_avx512_vnni();
// On Linux this also asks for the process's permission to use the tiles.
const char* lacks_amx();

const char* lacks_neon();
const char* lacks_i8mm();

}  // namespace int8::cpu
