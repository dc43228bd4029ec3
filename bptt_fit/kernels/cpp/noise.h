// The numbers of noise.py: Threefry-2x32 with 20 rounds (Salmon et al. 2011), then Box-Muller.
#pragma once

#include "functions.h"

namespace bptt {

struct Normals {
  V value[2];
};

// Draw number `draw` of the `draws` that each particle takes, for the particles from `particle` on.
BPTT_INLINE Normals normals(const Call& call, uint32_t particle, uint32_t draw, uint32_t draws) {
  constexpr int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[] = {call.key[0], call.key[1], call.key[0] ^ call.key[1] ^ 0x1BD11BDA};
  Words a = Words{} + (call.clock + keys[0]);
  Words b = lane_numbers<Words>() * draws + (particle * draws + draw + keys[1]);
#pragma GCC unroll 20
  for (uint32_t round = 0; round < 20; ++round) {
    a += b;
    b = (b << rotations[round % 8] | b >> (32 - rotations[round % 8])) ^ a;
    if (round % 4 == 3) {
      const uint32_t injection = round / 4 + 1;
      a += keys[injection % 3];
      b += keys[(injection + 1) % 3] + injection;
    }
  }
  const V unit = (__builtin_convertvector(reinterpret<Ints>(a >> 1), V) + real(0.5)) * real(0x1p-31);
  const V radius = sqrt(real(-2) * log(unit));
  const V angle = __builtin_convertvector(reinterpret<Ints>(b), V) * real(kPi * 0x1p-31);
  return {{radius * cos(angle), radius * sin(angle)}};
}

}  // namespace bptt
