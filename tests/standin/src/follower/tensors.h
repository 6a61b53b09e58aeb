// A kernel's view of its tensors.
#pragma once
#include "../standin.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/from_blob.h>

using at::Tensor;

template <class Visit> void each_tensor(const c10::IValue &value, Visit visit) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList())
        for (const c10::IValue &item : value.toListRef()) each_tensor(item, visit);
}

template <class Change> c10::IValue map_tensors(const c10::IValue &value, Change change) {
    if (value.isTensor())
        return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
    if (value.isDevice() && value.toDevice().is_cuda()) return c10::Device(c10::kCPU);
    if (!value.isList()) return value;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
    return list;
}

inline char *address_of(const Tensor &t) {
    return (char *)t.storage().data() + t.storage_offset() * t.itemsize();
}
inline bool shows_host_memory(const Tensor &t) {
    if (!t.is_cuda() || !t.numel() || !t.has_storage() || !t.storage().data()) return false;
    return standin::contents(address_of(t)) == address_of(t);
}
// A kernel reaches host memory only if it is pinned.
inline bool is_reachable(const Tensor &t) {
    return !shows_host_memory(t) || standin::is_pinned(address_of(t));
}
inline bool is_hollow(const Tensor &t) {
    return t.is_cuda() && t.storage().nbytes() > standin::value_limit();
}
inline bool is_half(const Tensor &t) {
    return t.scalar_type() == at::kHalf || t.scalar_type() == at::kBFloat16;
}

// Does not own the memory, as a kernel does not.
inline Tensor on_cpu(const Tensor &t) {
    if (!t.is_cuda()) return t;
    TORCH_CHECK(!t.numel() ||
                    at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(),
                                                     t.storage_offset()) <= t.storage().nbytes(),
                "standin: illegal memory access, beyond the end of a storage");
    Tensor alias = at::from_blob(standin::contents(address_of(t)), t.sizes(), t.strides(),
                                 at::dtype(t.scalar_type()));
    alias._set_conj(t.is_conj());
    alias._set_neg(t.is_neg());
    return alias;
}

inline double distinct_bytes(const Tensor &t) {
    double bytes = t.itemsize();
    for (int64_t d = 0; d < t.dim(); d++) bytes *= t.stride(d) ? t.size(d) : 1;
    return bytes;
}
