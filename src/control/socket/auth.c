#include "control/socket/auth.h"
#include <string.h>
#include <sys/param.h>

static uint64_t rotate(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static void mix(uint64_t state[4], int rounds) {
    while (rounds--) {
        state[0] += state[1];
        state[2] += state[3];
        state[1] = rotate(state[1], 13) ^ state[0];
        state[3] = rotate(state[3], 16) ^ state[2];
        state[0] = rotate(state[0], 32) + state[3];
        state[2] += state[1];
        state[1] = rotate(state[1], 17) ^ state[2];
        state[3] = rotate(state[3], 21) ^ state[0];
        state[2] = rotate(state[2], 32);
    }
}

uint64_t auth_hash(struct auth_key key, const void *message, size_t bytes) {
    uint64_t state[4] = {key.words[0] ^ 0x736f6d6570736575, key.words[1] ^ 0x646f72616e646f6d,
                         key.words[0] ^ 0x6c7967656e657261, key.words[1] ^ 0x7465646279746573};
    for (size_t at = 0; at <= bytes; at += sizeof(uint64_t)) {
        uint64_t word = (uint64_t)bytes << 56;
        memcpy(&word, (const char *)message + at, MIN(bytes - at, sizeof word));
        state[3] ^= word;
        mix(state, 2);
        state[0] ^= word;
    }
    state[2] ^= 0xff;
    mix(state, 4);
    return state[0] ^ state[1] ^ state[2] ^ state[3];
}

struct auth_key auth_derive_key(struct auth_key key, const void *salt, size_t bytes) {
    struct auth_key left = {{auth_hash(key, "a", 1), auth_hash(key, "b", 1)}};
    struct auth_key right = {{auth_hash(key, "c", 1), auth_hash(key, "d", 1)}};
    return (struct auth_key){{auth_hash(left, salt, bytes), auth_hash(right, salt, bytes)}};
}

uint64_t auth_mac(struct auth_key key, enum auth_side side, const struct challenge *challenge,
                  const struct hello *hello) {
    const struct greeting *greeting = &hello->greeting;
    uint64_t transcript[] = {
        side,          challenge->name,   challenge->nonce,        hello->nonce,
        greeting->tag, greeting->purpose, (uint32_t)greeting->rank};
    return auth_hash(key, transcript, sizeof transcript);
}
