/* A call's beginning and end, and the host's callbacks that do not replay. */
#include "call.h"

int call_fail(Call *call, const char *what, PyObject *details) {
    PyObject *name = details ? PyUnicode_FromString(what) : NULL;
    PyObject *error = name ? METHOD(call, explain, name, details) : NULL;
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(name);
    Py_XDECREF(details);
    return -1;
}

static void *checked(Call *call, buffer *made) {
    if (!made) ledger_stash_error(call->ledger);
    return made;
}

/* The caller writes through its own tensor, and `.data` has a version counter apart from that. */
static buffer *hold_argument(Call *call, const operand *o, PyObject *argument) {
    bool is_new = false;
    geometry view;
    int32_t storage = storage_find(call, argument, &is_new);
    if (storage < 0) return NULL;
    if (storage != o->storage)
        return buffer_new(call->ledger, call_alias(call, o->tensor), &o->view, false);
    if (geometry_read(argument, &view) < 0) return NULL;
    buffer *made = buffer_new(call->ledger, call_alias(call, argument), &view, false);
    geometry_clear(&view);
    return made;
}

static buffer *hold_operand(Call *call, const operand *o) {
    if (o->needs_copy)
        return buffer_new(call->ledger, CALL(TORCH(copy_view), o->tensor), &o->view, true);
    bool is_replayed = call->wants_operations || call->may_rerun;
    PyObject *argument = is_replayed ? call->storages.at[o->storage].argument : NULL;
    bool is_other = argument && argument != o->tensor;
    buffer *made = is_other
                       ? hold_argument(call, o, argument)
                       : buffer_new(call->ledger, call_alias(call, o->tensor), &o->view, false);
    if (made && is_replayed) made->probe = buffer_probe(made);
    if (made) made->is_common = argument && call->storages.at[o->storage].is_shared;
    if (made && o->witness && !is_other) {
        made->is_witness = true;
        *o->witness = Py_NewRef(made->tensor);
    }
    return made;
}

static void *hold(void *context, void *tensor) {
    Call *call = context;
    call->aside++;
    buffer *made = hold_operand(call, tensor);
    call->aside--;
    return checked(call, made);
}

static void *copy(void *context, void *object) {
    Call *call = context;
    buffer *source = object;
    call->aside++;
    buffer *made =
        source->is_common
            ? buffer_new(call->ledger, METHOD(call, copy_common, source->tensor), NULL, true)
            : buffer_copy(source);
    call->aside--;
    if (made && !source->twin) source->twin = Py_NewRef(made->tensor);
    return checked(call, made);
}

static void *allocate(void *context, size_t bytes, size_t page_offset) {
    Call *call = context;
    PyObject *tensor = PyObject_CallFunction(TORCH(allocate), "Onn", call->ledger->nothing,
                                             (Py_ssize_t)bytes, (Py_ssize_t)page_offset);
    return checked(call, buffer_new(call->ledger, tensor, NULL, true));
}

static void *address(void *object) {
    const buffer *self = object;
    PyObject *number = CALL(TORCH(address), self->tensor);
    void *data = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    if (PyErr_Occurred()) ledger_stash_error(self->ledger);
    return data;
}

static bool is_changed(void *object) {
    buffer *self = object;
    long long before = self->version;
    self->version = tensor_version(self->tensor);
    uint64_t probe = self->probe;
    if (probe) self->probe = buffer_probe(self);
    return buffer_left_twin(self) || self->version != before || self->probe != probe;
}

static int has_other_users(const buffer *held) {
    if (held->is_private) return 0;
    PyObject *storage = METHOD0(held->tensor, untyped_storage);
    PyObject *pointer = storage ? PyObject_GetAttr(storage, NAME(_cdata)) : NULL;
    long long users = pointer ? take_integer(CALL(TORCH(use_count), pointer)) : -1;
    Py_XDECREF(pointer);
    Py_XDECREF(storage);
    return users < 0 ? -1 : users > 2; /* the buffer's tensor, and `storage` itself */
}

static bool is_in_use(void *context, recoup_id value, void *held) {
    Call *call = context;
    if ((size_t)value >= call->values.count) return true;
    int32_t storage = call->values.at[value].storage;
    if (storage == RECOUP_NONE) return false;
    int in_use = -1;
    if (held) {
        in_use = has_other_users(held);
    } else {
        PyObject *found = PyObject_CallNoArgs(call->storages.at[storage].weak);
        if (found) in_use = found != Py_None;
        Py_XDECREF(found);
    }
    if (in_use < 0) ledger_stash_error(call->ledger);
    return in_use != 0;
}

static bool agree(void *context, bool wish) {
    Call *call = context;
    int agreed = take_truth(METHOD(call, agree, wish ? Py_True : Py_False));
    if (agreed < 0) ledger_stash_error(call->ledger);
    call->disagreed = agreed < 0;
    return agreed > 0;
}

static void forget(void *context) {
    Call *call = context;
    call->tape = NULL;
    Py_DECREF((PyObject *)call);
}

void fill_in_call_callbacks(recoup_host *host) {
    host->hold = hold;
    host->copy = copy;
    host->allocate = allocate;
    host->address = address;
    host->release = buffer_free;
    host->run = call_replay;
    host->is_in_use = is_in_use;
    host->is_changed = is_changed;
    host->agree = agree;
    host->forget = forget;
}

/* begin(client, block, index, key, compiled, verifies, verdicts, surroundings) returns whether
 * operations are wanted, and whether the block may be re-run. */
static PyObject *begin(PyObject *object, PyObject *args) {
    Call *self = (Call *)object;
    Client *client = NULL;
    recoup_entry entry = {.call = self};
    unsigned long long key = 0;
    unsigned long long surroundings = 0;
    int compiled = 0;
    int verifies = 0;
    PyObject *verdicts = NULL;
    if (!PyArg_ParseTuple(args, "O!iiKppOK", binding.Client, &client, &entry.block, &entry.index,
                          &key, &compiled, &verifies, &verdicts, &surroundings))
        return NULL;
    if (self->ledger || (verdicts != Py_None && !PyDict_Check(verdicts)))
        return PyErr_Format(PyExc_TypeError, "a call begins once, with a dict of verdicts or None");
    entry.key = key;
    entry.compiled = compiled;
    self->ledger = (Ledger *)Py_NewRef((PyObject *)client->ledger);
    self->verdicts = Py_NewRef(verdicts);
    self->knows_raw_writes = verdicts != Py_None && PyDict_GetItem(verdicts, Py_None);
    self->verifies = verifies;
    self->position = surroundings;
    self->backward_pass = -1;
    self->retains = true;
    if (!(self->storage_numbers = PyDict_New()) || client_enter(client) < 0 ||
        ledger_leave(self->ledger, recoup_tape_begin(client->client, &entry, &self->tape)) < 0)
        return NULL;
    Py_INCREF(object); /* the tape's */
    self->is_recording = true;
    self->wants_operations = recoup_tape_wants_operations(self->tape);
    self->may_rerun = recoup_tape_may_rerun(self->tape);
    self->has_opaque = compiled || recoup_tape_expects_rerun(self->tape);
    return Py_BuildValue("NN", PyBool_FromLong(self->wants_operations),
                         PyBool_FromLong(self->may_rerun));
}

static int check_recording(const Call *self) {
    if (self->is_recording) return 0;
    PyErr_SetString(TORCH(RecoupError), "the call is not being recorded");
    return -1;
}

/* What an earlier block was given too is shared, unless the caller keeps updating it in place. */
static int was_passed_unchanged(PyObject *seen, PyObject *storage, PyObject *tensor) {
    long long version = tensor_version(tensor);
    PyObject *earlier = PyDict_GetItemWithError(seen, storage);
    if (earlier && PyLong_AsLongLong(earlier) == version) return 1;
    PyObject *number = PyErr_Occurred() ? NULL : PyLong_FromLongLong(version);
    int status = number ? PyDict_SetItem(seen, storage, number) : -1;
    Py_XDECREF(number);
    return status;
}

static int add_argument(Call *self, PyObject *tensor, PyObject *seen) {
    operand found;
    int read = operand_read(self, tensor, &found);
    self->has_effects |= read == 0; /* it could not be passed again */
    if (read <= 0) return read;
    storage_info *storage = &self->storages.at[found.storage];
    int status = 0;
    if (!found.weight && storage->value == RECOUP_NONE) {
        status = was_passed_unchanged(seen, storage->weak, tensor);
        storage->is_argument = true;
        if (!storage->argument) storage->argument = Py_NewRef(tensor);
        storage->is_shared |= status > 0;
    }
    if (status >= 0) status = operand_resolve(self, &found, false);
    if (status >= 0 && RC_PUSH(self->arguments, found)) return 0;
    if (status >= 0) PyErr_NoMemory();
    operand_clear(&found);
    return -1;
}

/* add_inputs(arguments, the storages of the step's earlier arguments, buffers, notes saves,
 * asks about weights) */
static PyObject *add_inputs(PyObject *object, PyObject *args) {
    Call *self = (Call *)object;
    PyObject *arguments = NULL;
    PyObject *seen = NULL;
    PyObject *buffers = NULL;
    int notes_saved = 0;
    int asks_about_weights = 0;
    if (!PyArg_ParseTuple(args, "O!O!O!pp", &PyList_Type, &arguments, &PyDict_Type, &seen,
                          &PyList_Type, &buffers, &notes_saved, &asks_about_weights) ||
        check_recording(self) < 0)
        return NULL;
    self->notes_saved = notes_saved;
    self->asks_about_weights = asks_about_weights;
    for (Py_ssize_t i = 0; i < PyList_Size(buffers); i++) {
        operand found;
        int read = operand_read(self, PyList_GetItem(buffers, i), &found);
        if (read < 0) return NULL;
        if (read == 0) continue;
        self->storages.at[found.storage].is_shared = true;
        operand_clear(&found);
    }
    for (Py_ssize_t i = 0; i < PyList_Size(arguments); i++)
        if (add_argument(self, PyList_GetItem(arguments, i), seen) < 0) return NULL;
    Py_RETURN_NONE;
}

/* For code that may write to the memory at any later time. A re-run would repeat that write, so it
 * needs an argument as it was, like any other reader. */
static int expose_for_good(Call *self, const operand *found) {
    storage_info *storage = &self->storages.at[found->storage];
    bool is_news = storage->is_argument && !storage->is_exposed;
    storage->is_exposed = true;
    if (!is_news) return 0;
    self->values.at[storage->value].is_read = true;
    return self->may_rerun ? take_nothing(METHOD(self, before_write, found->tensor, Py_True)) : 0;
}

static PyObject *expose(PyObject *object, PyObject *tensor) {
    Call *self = (Call *)object;
    if (!self->is_recording || !self->wants_operations || self->aside || self->in_handler)
        Py_RETURN_NONE;
    operand found;
    int status = operand_read(self, tensor, &found);
    if (status > 0) {
        /* An autograd.Function is done with the memory when it returns; other code may not be. */
        status = take_truth(PyObject_CallNoArgs(TORCH(outside_function)));
        if (status > 0 && !found.weight) status = expose_for_good(self, &found);
        if (status >= 0) status = operand_expose(self, &found);
        operand_clear(&found);
    }
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *observe(PyObject *object, PyObject *observer) {
    Call *self = (Call *)object;
    Py_XDECREF(self->observer);
    self->observer = Py_NewRef(observer);
    Py_RETURN_NONE;
}

static PyObject *skip_leaves(PyObject *object, PyObject *count) {
    ((Call *)object)->leaf_count += (int32_t)PyLong_AsLong(count);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int list_results(Call *self, PyObject *tensors, recoup_id *results, size_t *count) {
    for (Py_ssize_t i = 0; i < PyList_Size(tensors); i++) {
        operand found;
        int status = operand_read(self, PyList_GetItem(tensors, i), &found);
        if (status == 0) continue;
        if (status < 0) return -1;
        value_info *known = NULL;
        recoup_id value = self->storages.at[found.storage].value;
        if (!found.weight && value != RECOUP_NONE) known = &self->values.at[value];
        if (known) {
            known->is_blank = false;
            status = operand_resolve(self, &found, false);
            results[(*count)++] = found.value;
        }
        operand_clear(&found);
        if (status < 0) return -1;
    }
    return 0;
}

static void forget_reruns(Call *self) {
    operands_truncate(&self->arguments, 0);
    while (self->saves.count) geometry_clear(&self->saves.at[--self->saves.count].view);
}

static int end_tape(Call *self, recoup_exit *exit) {
    pending_error pending = error_set_aside();
    exit->failed |= pending.type != NULL;
    self->is_recording = false;
    for (size_t i = 0; i < self->storages.count; i++) Py_CLEAR(self->storages.at[i].argument);
    int status = ledger_enter(self->ledger);
    if (status == 0) {
        recoup_status ended = recoup_tape_end(self->tape, exit);
        status = ledger_leave(self->ledger, self->disagreed ? RECOUP_HOST : ended);
    }
    self->reruns = exit->rerun;
    if (!self->reruns) forget_reruns(self);
    Py_CLEAR(self->storage_numbers);
    Py_CLEAR(self->observer);
    if (!pending.type) return status;
    error_take_back(pending);
    return -1;
}

/* Ends the tape of a block that has failed. Does nothing if it has ended, or never began. */
static PyObject *abandon(PyObject *object, PyObject *unused) {
    (void)unused;
    Call *self = (Call *)object;
    recoup_exit exit = {.failed = true};
    return self->is_recording && end_tape(self, &exit) < 0 ? NULL : Py_NewRef(Py_None);
}

/* end(results, may be re-run, communicates) returns the call's
 * structure, whether it will and can be re-run, and how many tensors it saved. */
static PyObject *end(PyObject *object, PyObject *args) {
    Call *self = (Call *)object;
    PyObject *tensors = NULL;
    int rerunnable = 0;
    int communicates = 0;
    if (!PyArg_ParseTuple(args, "O!pp", &PyList_Type, &tensors, &rerunnable, &communicates) ||
        check_recording(self) < 0)
        return NULL;
    recoup_exit exit = {.witness = self->leaf_count};
    recoup_id *results = PyMem_Malloc(PyList_Size(tensors) * sizeof *results);
    if (!results) return PyErr_NoMemory();
    (void)list_results(self, tensors, results, &exit.result_count);
    exit.results = results;
    if (rerunnable && self->has_opaque && !self->has_effects) exit.flags |= RECOUP_RERUNNABLE;
    if (communicates || self->communicates) exit.flags |= RECOUP_COMMUNICATES;
    int status = end_tape(self, &exit);
    PyMem_Free(results);
    return status < 0
               ? NULL
               : Py_BuildValue("KNi", (unsigned long long)exit.structure,
                               PyBool_FromLong(exit.rerun && rerunnable && !self->has_effects),
                               self->leaf_count);
}

static void call_dealloc(PyObject *object) {
    Call *self = (Call *)object;
    for (size_t i = 0; i < self->storages.count; i++) {
        Py_DECREF(self->storages.at[i].weak);
        weight_release(self->storages.at[i].weight);
    }
    for (size_t i = 0; i < self->values.count; i++) {
        geometry_clear(&self->values.at[i].view);
        Py_XDECREF(self->values.at[i].fingerprint);
    }
    for (size_t i = 0; i < self->operations.count; i++) {
        const operation *op = &self->operations.at[i];
        Py_XDECREF(op->runner);
        Py_XDECREF(op->args);
        Py_XDECREF(op->kwargs);
        Py_XDECREF(op->source_line);
    }
    forget_reruns(self);
    operands_truncate(&self->operands, 0);
    void *lists[] = {self->storages.at, self->values.at,    self->operations.at, self->saves.at,
                     self->operands.at, self->arguments.at, self->inputs.at,     self->outputs.at};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) rc_free(lists[i]);
    Py_XDECREF(self->storage_numbers);
    Py_XDECREF(self->verdicts);
    Py_XDECREF(self->observer);
    Py_XDECREF((PyObject *)self->ledger);
    free_instance(object);
}

int add_call_type(PyObject *module) {
    static PyMethodDef methods[] = {
        {"__torch_dispatch__", (PyCFunction)(void (*)(void))call_dispatch, METH_FASTCALL, NULL},
        {"begin", begin, METH_VARARGS, NULL},
        {"add_inputs", add_inputs, METH_VARARGS, NULL},
        {"run", (PyCFunction)(void (*)(void))call_run, METH_FASTCALL, NULL},
        {"abandon", abandon, METH_NOARGS, NULL},
        {"pack", call_pack, METH_O, NULL},
        {"observe", observe, METH_O, NULL},
        {"skip_leaves", skip_leaves, METH_O, NULL},
        {"expose", expose, METH_O, NULL},
        {"end", end, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew},
                                  {Py_tp_dealloc, call_dealloc},
                                  {Py_tp_methods, methods},
                                  {0}};
    static PyType_Spec spec = {"recoup._engine.Call", sizeof(Call), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    return add_type(module, &spec, &binding.Call);
}
