// A hint that brings memory into L2 ahead of its loads, without taking registers.
#pragma once

#include <hardware.cuh>

DEVICE void prefetch(const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
