// The runtime's calls that allocate, pin and copy memory.
#include "calls.h"

cudaError_t copy(void *to, const void *from, size_t bytes, cudaStream_t handle) {
    LOCKED;
    if (!bytes) return cudaSuccess;
    CUstream_st &stream = resolve(handle);
    bool is_in = !m.is_device(from), is_out = !m.is_device(to);
    const void *host = is_in ? from : is_out ? to : nullptr;
    bool is_pageable = host && !range_of(m.pinned, host);
    // CUDA refuses a copy that runs off the end of a pinned range, even into the next one.
    if (host && !is_pageable && !range_of(m.pinned, host, bytes))
        return fail(cudaErrorInvalidValue);
    const char *who = is_in ? "a copy to the device" : is_out ? "a copy to the host" : "a copy";
    double seconds =
        LINK_LATENCY_SECONDS + bytes / (is_pageable ? PAGEABLE_RATE : m.card.link_rate);
    m.counters[is_in ? "bytes_in" : is_out ? "bytes_out" : "bytes_within"] += bytes;
    m.counters["copies"]++;
    if (host) copied_seconds += seconds;
    m.enqueue(stream, host ? seconds : depth ? 0 : 2 * bytes / m.card.memory_rate);
    m.launch(stream);
    if (!is_in || !is_pageable) m.touch(stream, from, bytes, false, who);
    if (!is_out || !is_pageable) m.touch(stream, to, bytes, true, who);
    auto move = [=, &m] { memmove(m.contents(to), m.contents(from), bytes); };
    if (bytes <= standin::value_limit() && !depth && host && !is_pageable)
        m.put_off(stream, move);
    else if (bytes <= standin::value_limit() && (!depth || is_out))
        standin::perform(handle, move);
    if (is_pageable && (is_out || bytes > 64 * 1024))
        m.wait_for(stream.seen, stream.done, "syncs_pageable_copy");
    return cudaSuccess;
}

cudaError_t pin(void *host, size_t bytes) {
    LOCKED;
    if (breaks_capture("pinning")) return fail(cudaErrorStreamCaptureUnsupported);
    auto next = m.pinned.lower_bound(uintptr_t(host));
    if (range_of(m.pinned, host) ||
        (next != m.pinned.end() && next->first < uintptr_t(host) + bytes))
        return fail(cudaErrorHostMemoryAlreadyRegistered);
    if (m.pinned_bytes + bytes > setting("STANDIN_PINNED_MIB", 1e9) * MIB)
        return fail(cudaErrorMemoryAllocation);
    m.pinned[uintptr_t(host)] = {bytes, current_device};
    m.pinned_bytes += bytes;
    return cudaSuccess;
}

cudaError_t unpin(void *host, bool unmaps) {
    LOCKED;
    auto found = m.pinned.find(uintptr_t(host));
    if (found == m.pinned.end()) return fail(cudaErrorHostMemoryNotRegistered);
    if (breaks_capture("unpinning")) return fail(cudaErrorStreamCaptureUnsupported);
    size_t bytes = found->second.bytes;
    if (unmaps) {
        m.drain(current_device, "syncs_free_host");
        munmap(host, bytes);
    }
    m.forget(host, bytes);
    m.pinned_bytes -= bytes;
    m.pinned.erase(found);
    return cudaSuccess;
}

extern "C" {

cudaError_t cudaMalloc(void **address, size_t bytes) {
    LOCKED;
    if (!bytes) {
        *address = nullptr;
        return ok();
    }
    if (breaks_capture("cudaMalloc")) return fail(cudaErrorStreamCaptureUnsupported);
    bytes = whole(bytes);
    if (!m.take(current_device, bytes)) return fail(cudaErrorMemoryAllocation);
    m.counters["mallocs"]++;
    m.pay(MALLOC_SECONDS);
    *address = m.reserve(bytes, current_device);
    m.spoil(*address, bytes);
    return ok();
}

cudaError_t cudaFree(void *address) {
    LOCKED;
    if (!address) return ok();
    auto found = m.reserved.find(uintptr_t(address));
    if (found == m.reserved.end()) return fail(cudaErrorInvalidValue);
    if (breaks_capture("cudaFree")) return fail(cudaErrorStreamCaptureUnsupported);
    m.drain(found->second.device, "syncs_free");
    m.pay(MALLOC_SECONDS);
    m.forget(address, found->second.bytes);
    m.used_bytes[found->second.device] -= found->second.bytes;
    m.reserved.erase(found);
    return ok();
}

// backend:cudaMallocAsync, over a pool that never fragments. It is right for one stream only.
struct CUmemPoolHandle_st {
    size_t used, most, reserved;
} pools[MOST_DEVICES];
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
    *pool = pools + device;
    return ok();
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t) {
    LOCKED;
    m.used_bytes[pool - pools] -= pool->reserved - pool->used;
    pool->reserved = pool->used;
    return ok();
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void *) {
    if (attribute == cudaMemPoolAttrUsedMemHigh) pool->most = pool->used;
    return ok();
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void *value) {
    bool is_most =
        attribute == cudaMemPoolAttrUsedMemHigh || attribute == cudaMemPoolAttrReservedMemHigh;
    size_t current = attribute == cudaMemPoolAttrReservedMemCurrent ? pool->reserved : pool->used;
    *(size_t *)value = is_most ? pool->most : current;
    return ok();
}

cudaError_t cudaMallocAsync(void **address, size_t bytes, cudaStream_t) {
    LOCKED;
    bytes = (bytes + 4095) / 4096 * 4096;
    auto &pool = pools[current_device];
    size_t reserved = std::max(pool.reserved, pool.used + bytes);
    if (!m.take(current_device, reserved - pool.reserved)) return fail(cudaErrorMemoryAllocation);
    pool.reserved = reserved;
    pool.most = std::max(pool.most, pool.used += bytes);
    *address = m.reserve(bytes, current_device);
    m.spoil(*address, bytes);
    return ok();
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) {
    LOCKED;
    Range range = m.reserved.at(uintptr_t(address));
    m.enqueue(resolve(stream), 0);
    m.catch_up(resolve(stream).seen);
    m.touch(resolve(stream), address, range.bytes, true, "cudaFreeAsync");
    pools[range.device].used -= range.bytes;
    m.reserved.erase(uintptr_t(address));
    return ok();
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    LOCKED;
    m.counters["mem_get_info"]++;
    *total = m.total_bytes;
    *free = m.total_bytes - m.used_bytes[current_device];
    return ok();
}

cudaError_t cudaHostAlloc(void **host, size_t bytes, unsigned) {
    *host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*host == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    cudaError_t error = pin(*host, bytes);
    if (error) munmap(*host, bytes);
    return error ? error : ok();
}

cudaError_t cudaFreeHost(void *host) { return unpin(host, true); }
cudaError_t cudaHostRegister(void *host, size_t bytes, unsigned) { return pin(host, bytes); }
cudaError_t cudaHostUnregister(void *host) { return unpin(host, false); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *address) {
    LOCKED;
    const Range *device = range_of(m.reserved, address), *host = range_of(m.pinned, address);
    *found = {};
    found->type = device ? cudaMemoryTypeDevice
                  : host ? cudaMemoryTypeHost
                         : cudaMemoryTypeUnregistered;
    found->device = device ? device->device : host ? host->device : -2;
    found->devicePointer = device || host ? (void *)address : nullptr;
    found->hostPointer = device ? nullptr : (void *)address;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, cudaMemcpyKind, cudaStream_t s) {
    ok();
    return copy(to, from, n, s);
}
cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t n, cudaStream_t s) {
    return copy(to, from, n, s);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
    cudaError_t error = copy(to, from, bytes, nullptr);
    return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    LOCKED;
    m.counters["launches"]++;
    m.enqueue(resolve(stream), 0);
    m.launch(resolve(stream));
    m.touch(resolve(stream), to, bytes, true, "a memset");
    if (!depth && bytes <= standin::value_limit())
        standin::perform(stream, [=, &m] { memset(m.contents(to), byte, bytes); });
    return ok();
}

} // extern "C"
