/* The Python binding of a ledger. */
#include "ext/base/device.h"
#include "ext/base/keys.h"
#include "ext/tape/call.h"
#include "ext/tape/outside.h"
#include "ext/types/budget.h"

static PyObject *ledger_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"nothing",          "ordinal",      "read_memory",
                            "stream",           "untimed",      "flops_per_second",
                            "bytes_per_second", "record_bytes", NULL};
    PyObject *nothing = NULL;
    PyObject *reader = Py_None;
    PyObject *stream = Py_None;
    recoup_device device = {0};
    int untimed = 0;
    long long record_bytes = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "Oi|$OOpddL", names, &nothing, &device.ordinal,
                                     &reader, &stream, &untimed, &device.flops_per_second,
                                     &device.bytes_per_second, &record_bytes))
        return NULL;
    device.untimed = untimed;
    device.record_bytes = record_bytes;
    Ledger *self = (Ledger *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->nothing = Py_NewRef(nothing);
    self->read_memory = Py_NewRef(reader);
    self->stream = Py_NewRef(stream);
    self->ordinal = device.ordinal;
    self->is_cpu = device.ordinal == RECOUP_CPU;
    recoup_host host = {0};
    fill_in_device_callbacks(self, &host);
    fill_in_call_callbacks(&host);
    recoup_status status = recoup_ledger_new(&host, &device, &self->ledger);
    if (status == RECOUP_OK) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return raise_status(status);
}

static void ledger_dealloc(PyObject *object) {
    Ledger *self = (Ledger *)object;
    recoup_ledger_free(self->ledger);
    rc_free(self->chores.at);
    Py_XDECREF(self->reading_error.type);
    Py_XDECREF(self->reading_error.error);
    Py_XDECREF(self->reading_error.traceback);
    Py_XDECREF(self->copies);
    Py_XDECREF(self->nothing);
    Py_XDECREF(self->read_memory);
    Py_XDECREF(self->stream);
    free_instance(object);
}

static PyObject *forward_done(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Ledger *self = (Ledger *)object;
    if (ledger_enter(self) < 0 || leave_step_call(self, recoup_step_forward_done(self->ledger)) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *watch_outside(PyObject *object, PyObject *drawing) {
    if (outside_watch((Ledger *)object, drawing) < 0) return NULL;
    keys_switch(true);
    Py_RETURN_NONE;
}

/* Each thread switches its dispatch keys off at its next operation. */
static PyObject *stop_watching_outside(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    return outside_stop_watching((Ledger *)object) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Returns the step's peak, or None if no step has ended. */
static PyObject *end_step(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Ledger *self = (Ledger *)object;
    if (ledger_enter(self) < 0) return NULL;
    uint64_t steps = recoup_ledger_stats(self->ledger).steps;
    recoup_status status = recoup_step_end(self->ledger);
    recoup_stats stats = recoup_ledger_stats(self->ledger);
    bool is_worth_watching = recoup_step_make_room(self->ledger, 0);
    if (leave_step_call(self, status) < 0 ||
        (!is_worth_watching && outside_stop_watching(self) < 0))
        return NULL;
    return stats.steps == steps ? Py_NewRef(Py_None) : PyLong_FromLongLong(stats.peak_bytes);
}

static PyMethodDef ledger_methods[] = {
    {"forward_done", forward_done, METH_NOARGS, NULL},
    {"watch_outside", watch_outside, METH_O, NULL},
    {"stop_watching_outside", stop_watching_outside, METH_NOARGS, NULL},
    {"end_step", end_step, METH_NOARGS, NULL},
    {0},
};

int add_ledger_types(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_new, ledger_new},
                                  {Py_tp_dealloc, ledger_dealloc},
                                  {Py_tp_methods, ledger_methods},
                                  {0}};
    static PyType_Spec spec = {"recoup._engine.Ledger", sizeof(Ledger), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    if (add_budget_types(module) < 0 || add_type(module, &spec, &binding.Ledger) < 0) return -1;
    return add_client_types(module);
}
