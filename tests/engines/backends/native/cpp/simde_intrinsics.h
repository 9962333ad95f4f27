// AVX-512 VNNI's intrinsics from SIMDe, for a CPU with only AVX2. The conversions that it lacks are done in halves.
#pragma once

#define SPECDEC_EMULATED_INTRINSICS
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtph_ps halves_to_floats
#define _mm512_cvtps_ph(x, rounding) floats_to_halves(x)
#define _mm512_cvtepi8_epi32 bytes_to_ints

static inline __m512 halves_to_floats(__m256i x) {
    __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))};
    return simde_mm512_loadu_ps(parts);
}

static inline __m256i floats_to_halves(__m512 x) {
    __m256 parts[2];
    simde_mm512_storeu_ps(parts, x);
    return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], 0), _mm256_cvtps_ph(parts[0], 0));
}

static inline __m512i bytes_to_ints(__m128i x) {
    __m256i parts[] = {_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8))};
    return simde_mm512_loadu_si512(parts);
}
