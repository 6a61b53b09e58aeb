/* The Python binding of a tier. */
#include "ext/types/store.h"

#include "store/tier.h"

/* Tier(ledger, CUDA ordinal or -1, folder or None, capacity or -1, ranks) */
static PyObject *tier_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    (void)kwargs;
    PyObject *ledger = NULL;
    PyObject *folder = NULL;
    int device = 0;
    int ranks = 0;
    long long capacity = 0;
    if (!PyArg_ParseTuple(args, "O!iOLi", binding.Ledger, &ledger, &device, &folder, &capacity,
                          &ranks))
        return NULL;
    const char *path = folder == Py_None ? NULL : PyBytes_AsString(folder);
    Tier *self = PyErr_Occurred() ? NULL : (Tier *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->ledger = (Ledger *)Py_NewRef(ledger);
    size_t capacity_bytes = capacity < 0 ? RECOUP_AUTO_CAPACITY : (size_t)capacity;
    recoup_status status =
        path ? recoup_disk_tier_new(path, device, capacity_bytes, ranks, &self->tier)
             : recoup_host_tier_new(device, capacity_bytes, ranks, &self->tier);
    if (status == RECOUP_OK) return (PyObject *)self;
    self->tier = NULL;
    Py_DECREF((PyObject *)self);
    return raise_status(status);
}

static void free_tier(void *tier, recoup_id unused) {
    (void)unused;
    recoup_tier_free(tier);
}

static void tier_dealloc(PyObject *object) {
    Tier *self = (Tier *)object;
    if (self->tier) ledger_do(self->ledger, (chore){free_tier, self->tier, 0});
    Py_DECREF((PyObject *)self->ledger);
    free_instance(object);
}

#define BYTES(from, name) #name, (unsigned long long)(from).name
#define NUMBER(from, name) #name, (from).name
#define TRUTH(from, name) #name, PyBool_FromLong((from).name)

static PyObject *tier_describe(PyObject *object, PyObject *unused) {
    (void)unused;
    Tier *self = (Tier *)object;
    if (ledger_enter_nested(self->ledger) < 0) return NULL;
    recoup_tier_info info = recoup_tier_describe(self->tier);
    ledger_leave(self->ledger, RECOUP_OK);
    recoup_link link = info.link;
    return Py_BuildValue(
        "{sKsKsNsdsdsdsdsKsKsKsKsNsN}", BYTES(link, capacity_bytes), BYTES(link, scarce_bytes),
        TRUTH(link, frugal), NUMBER(link, out_bytes_per_second), NUMBER(link, in_bytes_per_second),
        NUMBER(link, latency_seconds), NUMBER(link, compute_seconds_per_byte),
        BYTES(info, used_bytes), BYTES(info, aside_bytes), BYTES(info, pinned_bytes),
        BYTES(info, written_bytes), TRUTH(info, buffered), TRUTH(info, staged));
}

static PyObject *with_tier(PyObject *object, void (*function)(recoup_tier *)) {
    Tier *self = (Tier *)object;
    if (ledger_enter(self->ledger) < 0) return NULL;
    function(self->tier);
    if (ledger_leave(self->ledger, RECOUP_OK) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *end_step(PyObject *self, PyObject *unused) {
    (void)unused;
    return with_tier(self, recoup_tier_end_step);
}

static PyObject *await_pinning(PyObject *self, PyObject *unused) {
    (void)unused;
    return with_tier(self, rc_host_tier_await_pinning);
}

static PyObject *set_aside(PyObject *object, PyObject *count) {
    Tier *self = (Tier *)object;
    size_t bytes = PyLong_AsSize_t(count);
    if (PyErr_Occurred() || ledger_enter(self->ledger) < 0) return NULL;
    bool fits = recoup_tier_set_aside(self->tier, bytes);
    return ledger_leave(self->ledger, RECOUP_OK) < 0 ? NULL : PyBool_FromLong(fits);
}

int add_tier_type(PyObject *module) {
    static PyMethodDef tier_methods[] = {
        {"describe", tier_describe, METH_NOARGS, NULL},
        {"end_step", end_step, METH_NOARGS, NULL},
        {"await_pinning", await_pinning, METH_NOARGS, NULL},
        {"set_aside", set_aside, METH_O, NULL},
        {0},
    };
    return add_simple_type(module, "recoup._engine.Tier", sizeof(Tier), tier_new, tier_dealloc,
                           tier_methods, &binding.Tier);
}
