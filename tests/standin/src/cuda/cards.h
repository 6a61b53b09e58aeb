// The cards that can be imagined, and what their work costs.
#pragma once

struct Card {
    const char *key, *name;
    int major, minor, processors, shared_kib;
    double mib, half_flops, fp32_flops, memory_rate, link_rate; // sustained, not peaks
};

inline const Card CARDS[] = {
    {"4090", "NVIDIA GeForce RTX 4090", 8, 9, 128, 99, 24564, 123.9e12, 62.0e12, 808e9, 24e9},
    {"3060", "NVIDIA GeForce RTX 3060", 8, 6, 28, 99, 12288, 19.1e12, 9.5e12, 288e9, 24e9},
    {"5060-ti", "NVIDIA GeForce RTX 5060 Ti", 12, 0, 36, 99, 16311, 35.6e12, 17.8e12, 358e9, 24e9},
    {"5090", "NVIDIA GeForce RTX 5090", 12, 0, 170, 99, 32607, 157.1e12, 78.6e12, 1432e9, 48e9},
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 227, 81559, 593.4e12, 40.2e12, 2680e9, 48e9},
};

constexpr double LAUNCH_SECONDS = 20e-6, CALL_SECONDS = 2e-6, MALLOC_SECONDS = 1e-3;
constexpr double LEAST_KERNEL_SECONDS = 3e-6, LINK_LATENCY_SECONDS = 20e-6, PAGEABLE_RATE = 8e9;
