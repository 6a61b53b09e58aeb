/* The Python methods of a Call, which begin, run and end it. */
#include "ext/tape/call.h"
#include "base/hash.h"
#include "ext/base/keys.h"
#include "ext/tape/outside.h"
#include "ext/tape/shortcuts.h"

#include <structmember.h>

/* begin(client, verdicts, block=, index=, key=, surroundings=, is_opaque=, can_checkpoint=,
 * boldest_way=, kind=, sizes=) returns False if the client's step has just ended. */
static PyObject *begin(PyObject *object, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"",
                            "",
                            "block",
                            "index",
                            "key",
                            "surroundings",
                            "is_opaque",
                            "can_checkpoint",
                            "boldest_way",
                            "kind",
                            "sizes",
                            NULL};
    Call *self = (Call *)object;
    Client *client = NULL;
    recoup_entry entry = {.call = self};
    unsigned long long key = 0;
    unsigned long long surroundings = 0;
    unsigned long long kind = 0;
    PyObject *sizes = NULL;
    int is_opaque = 0;
    int can_checkpoint = 0;
    int boldest_way = 0;
    PyObject *verdicts = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!OiiKKppiKO!", names, binding.Client, &client,
                                     &verdicts, &entry.block, &entry.index, &key, &surroundings,
                                     &is_opaque, &can_checkpoint, &boldest_way, &kind, &PyList_Type,
                                     &sizes))
        return NULL;
    if (self->ledger || (verdicts != Py_None && !PyDict_Check(verdicts)))
        return PyErr_Format(PyExc_TypeError, "a call begins once, with a dict of verdicts or None");
    for (Py_ssize_t i = 0; i < PyList_Size(sizes); i++)
        entry.sizes[RC_MIN(i, RECOUP_MAX_SIZES - 1)] += PyLong_AsLongLong(PyList_GetItem(sizes, i));
    if (PyErr_Occurred()) return NULL;
    entry.key = key;
    entry.kind = kind;
    entry.compiled = is_opaque;
    entry.can_checkpoint = can_checkpoint;
    entry.boldest_way = (recoup_way)boldest_way;
    if (client_enter(client) < 0) return NULL;
    if (!recoup_step_has(client->client)) { /* another thread's backward has ended the step */
        ledger_leave(client->ledger, RECOUP_OK);
        Py_RETURN_FALSE;
    }
    self->ledger = (Ledger *)Py_NewRef((PyObject *)client->ledger);
    self->verdicts = Py_NewRef(verdicts);
    self->knows_raw_writes = verdicts != Py_None && PyDict_GetItem(verdicts, Py_None);
    self->position = surroundings;
    self->backward_pass = -1;
    self->last_save = self->previous_save = RECOUP_NONE;
    self->checked_save = self->other_checked_save = RECOUP_NONE;
    self->retains = true;
    self->storage_numbers = PyDict_New();
    recoup_status status = self->storage_numbers
                               ? recoup_tape_begin(client->client, &entry, &self->tape)
                               : RECOUP_NO_MEMORY;
    bool has_ample_room = recoup_step_has_ample_room(self->ledger->ledger);
    if (ledger_leave(self->ledger, status) < 0) return NULL;
    Py_INCREF(object); /* the tape's reference, which `forget` releases */
    self->is_recording = true;
    self->wants_operations = recoup_tape_wants_operations(self->tape);
    self->may_rerun = recoup_tape_may_rerun(self->tape);
    self->has_opaque = is_opaque || recoup_tape_expects_rerun(self->tape);
    self->planned_way = recoup_tape_planned_way(self->tape);
    self->way = self->planned_way <= entry.boldest_way ? self->planned_way : RECOUP_WAY_TAPE;
    self->is_unwatched = self->way != RECOUP_WAY_TAPE && has_ample_room && outside_is_watched() &&
                         !outside_handler();
    Py_RETURN_TRUE;
}

static int check_recording(const Call *self) {
    if (self->is_recording) return 0;
    PyErr_SetString(TORCH(RecoupError), "the call is not being recorded");
    return -1;
}

/* Whether an earlier block was given this storage at the same version. Such an argument counts as
 * shared, unlike one that the caller keeps updating in place. */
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
    self->has_effects |= read == 0; /* a re-run could not be given this argument */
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
    if (self->may_rerun) operand_note_read(self, &found);
    if (status >= 0 && RC_PUSH(self->arguments, found)) return 0;
    if (status >= 0) PyErr_NoMemory();
    operand_clear(&found);
    return -1;
}

static int add_weight(Call *self, PyObject *tensor) {
    int is_plain = is_tensor(tensor) ? tensor_is_plain(tensor) : 0;
    if (is_plain <= 0) return is_plain;
    bool is_new = false;
    int32_t storage = storage_find(self, tensor, &is_new);
    if (storage < 0) {
        if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) return -1;
        PyErr_Clear();
        return 0;
    }
    storage_info *info = &self->storages.at[storage];
    info->has_many_owners |= info->owner && info->owner != tensor;
    Py_CLEAR(info->owner);
    if (!info->has_many_owners) info->owner = Py_NewRef(tensor);
    return 0;
}

/* add_inputs(arguments, the storages of the step's earlier arguments, buffers, weights, notes
 * saves, asks about weights) returns a hash of which storages the weights have. */
static PyObject *add_inputs(PyObject *object, PyObject *args) {
    Call *self = (Call *)object;
    PyObject *arguments = NULL;
    PyObject *seen = NULL;
    PyObject *buffers = NULL;
    PyObject *weights = NULL;
    int notes_saved = 0;
    int asks_about_weights = 0;
    if (!PyArg_ParseTuple(args, "O!O!O!O!pp", &PyList_Type, &arguments, &PyDict_Type, &seen,
                          &PyList_Type, &buffers, &PyList_Type, &weights, &notes_saved,
                          &asks_about_weights) ||
        check_recording(self) < 0)
        return NULL;
    self->notes_saved = notes_saved;
    self->asks_about_weights = asks_about_weights;
    for (Py_ssize_t i = 0; i < PyList_Size(weights); i++)
        if (add_weight(self, PyList_GetItem(weights, i)) < 0) return NULL;
    uint64_t places = 0;
    for (size_t i = 0; i < self->storages.count; i++)
        places = rc_mix(places, (uintptr_t)PyObject_Hash(self->storages.at[i].weak));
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
    return PyLong_FromUnsignedLongLong(places);
}

/* For code that may write to the memory at any later time. A re-run would repeat that write, so it
 * needs the argument's bytes from before the write. */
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
    if (!call_takes_operations(self)) Py_RETURN_NONE;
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

static PyObject *call_unwatched(PyObject *function, PyObject *args, PyObject *kwargs) {
    bool keys = keys_switch(false);
    PyObject *result = PyObject_Call(function, args, kwargs);
    keys_switch(keys);
    return result;
}

/* run(function, args, kwargs, pack, unpack, mode or None) calls a block with its saves and its
 * operations recorded. In Python, Ctrl-C could fall between a push and its `try`, and leave the
 * hooks there for good. */
static PyObject *run(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    if (count != 6 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2]))
        return PyErr_Format(PyExc_TypeError,
                            "expected a function, its arguments, hooks and a mode");
    if (take_nothing(CALL(TORCH(push_hooks), args[3], args[4])) < 0) return NULL;
    Call *self = (Call *)object;
    bool has_mode = self->wants_operations && args[5] != Py_None &&
                    take_nothing(CALL(TORCH(push_mode), args[5])) == 0;
    self->was_intercepted = self->is_compiled || (self->wants_operations && !has_mode);
    PyObject *listener = self->was_intercepted ? object : NULL;
    PyObject *result = NULL;
    if (!PyErr_Occurred())
        result = self->is_unwatched ? call_unwatched(args[0], args[1], args[2])
                                    : intercept(listener, args[0], args[1], args[2]);
    pending_error pending = error_set_aside();
    if (has_mode && take_nothing(CALL(TORCH(pop_mode), Py_None)) < 0) PyErr_Clear();
    (void)take_nothing(PyObject_CallNoArgs(TORCH(pop_hooks)));
    error_take_back(pending);
    return result;
}

/* dispatch(operator, args, kwargs) */
static PyObject *dispatch(PyObject *object, PyObject *arguments) {
    PyObject *key = NULL;
    PyObject *args = NULL;
    PyObject *kwargs = NULL;
    if (!PyArg_ParseTuple(arguments, "OO!O!", &key, &PyTuple_Type, &args, &PyDict_Type, &kwargs))
        return NULL;
    const operator_info *info = operator_of(key);
    return info ? call_dispatch((Call *)object, info, args, PyDict_Size(kwargs) ? kwargs : NULL)
                : NULL;
}

/* record_function(its kind, forward, runner, tensors, FLOPs for each element of its result) */
static PyObject *record_function(PyObject *object, PyObject *args) {
    PyObject *key = NULL;
    PyObject *forward = NULL;
    PyObject *runner = NULL;
    PyObject *tensors = NULL;
    double flops = 0;
    if (!PyArg_ParseTuple(args, "OOOO!d", &key, &forward, &runner, &PyTuple_Type, &tensors, &flops))
        return NULL;
    const operator_info *info = operator_of(key);
    bool keys = keys_switch(false);
    PyObject *result =
        info ? call_function((Call *)object, info, forward, runner, tensors, flops) : NULL;
    keys_switch(keys);
    return result;
}

/* Calls a function that runs the block again. Compiled code guards on the thread's dispatch keys,
 * so the keys are set as they were in forward. */
static PyObject *run_again(PyObject *object, PyObject *function) {
    Call *self = (Call *)object;
    PyObject *nothing = PyTuple_New(0);
    bool was_rerunning = self->is_rerunning;
    self->is_rerunning = true;
    self->heavy_count = 0;
    PyObject *result = intercept(self->was_intercepted ? object : NULL, function, nothing, NULL);
    self->is_rerunning = was_rerunning;
    Py_DECREF(nothing);
    return result;
}

static PyObject *takes_operations(PyObject *object, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(call_takes_operations((Call *)object));
}

/* Whether the storage is an argument's, or was made in this call. */
static PyObject *owns(PyObject *object, PyObject *storage) {
    Call *self = (Call *)object;
    PyObject *weak = check_recording(self) < 0 ? NULL : PyWeakref_NewRef(storage, NULL);
    PyObject *number = weak ? PyDict_GetItemWithError(self->storage_numbers, weak) : NULL;
    Py_XDECREF(weak);
    if (!number) return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    const storage_info *info = &self->storages.at[PyLong_AsLong(number)];
    return PyBool_FromLong(!info->weight && (info->is_made_here || info->is_argument));
}

static PyObject *storage_checksum(PyObject *object, PyObject *tensor) {
    return checksum_of_range((Call *)object, tensor, WHOLE_STORAGE);
}

static PyObject *checksum(PyObject *object, PyObject *tensor) {
    return checksum_of_elements((Call *)object, tensor);
}

/* hold_arguments(what `fall_back` needs or None, whether it is to serve all tickets) */
static PyObject *hold_arguments(PyObject *object, PyObject *args) {
    Call *self = (Call *)object;
    PyObject *held = NULL;
    int falls_back = 0;
    if (!PyArg_ParseTuple(args, "Op", &held, &falls_back)) return NULL;
    Py_CLEAR(self->held_arguments);
    if (held != Py_None) self->held_arguments = Py_NewRef(held);
    self->falls_back = falls_back && self->held_arguments;
    Py_RETURN_NONE;
}

/* For a call that has ended: makes `fall_back` serve all its tickets. Returns whether that is
 * possible. */
static PyObject *discard_tape(PyObject *object, PyObject *unused) {
    (void)unused;
    Call *self = (Call *)object;
    self->falls_back = self->held_arguments != NULL;
    call_settle_tickets(self);
    return PyBool_FromLong(self->falls_back);
}

/* A write to a cache rules out a planned re-run, so only falling back frees opaque values. */
static PyObject *should_fall_back(PyObject *object, PyObject *unused) {
    (void)unused;
    const Call *self = (Call *)object;
    bool has_cache = false;
    for (size_t i = 0; i < self->storages.count; i++) has_cache |= self->storages.at[i].is_cache;
    for (size_t i = 0; has_cache && i < self->values.count; i++) {
        const value_info *value = &self->values.at[i];
        if (value->is_opaque && value->is_read && value->storage != RECOUP_NONE &&
            self->storages.at[value->storage].is_made_here)
            Py_RETURN_TRUE;
    }
    Py_RETURN_FALSE;
}

static PyObject *note_rerun(PyObject *object, PyObject *bytes) {
    Call *self = (Call *)object;
    long long count = PyLong_AsLongLong(bytes);
    if (PyErr_Occurred() || ledger_enter(self->ledger) < 0) return NULL;
    if (self->tape) recoup_tape_note_rerun(self->tape, count);
    ledger_leave(self->ledger, RECOUP_OK);
    Py_RETURN_NONE;
}

static PyObject *observe(PyObject *object, PyObject *observer) {
    Call *self = (Call *)object;
    Py_XDECREF(self->observer);
    self->observer = Py_NewRef(observer);
    Py_RETURN_NONE;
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
    for (size_t i = 0; i < self->storages.count; i++) {
        Py_CLEAR(self->storages.at[i].argument);
        Py_CLEAR(self->storages.at[i].owner);
    }
    if (exit->failed) Py_CLEAR(self->held_arguments);
    if (!exit->failed) call_settle_tickets(self);
    int status = ledger_enter(self->ledger);
    if (status == 0) {
        recoup_status ended = recoup_tape_end(self->tape, exit);
        status = ledger_leave(self->ledger, self->disagreed ? RECOUP_HOST : ended);
    }
    if (!exit->may_rerun) forget_reruns(self);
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

/* end(results, may be re-run, communicates) returns the call's structure, whether it will be
 * re-run, and whether it might be. */
static PyObject *end(PyObject *object, PyObject *args) {
    Call *self = (Call *)object;
    PyObject *tensors = NULL;
    int rerunnable = 0;
    int communicates = 0;
    if (!PyArg_ParseTuple(args, "O!pp", &PyList_Type, &tensors, &rerunnable, &communicates) ||
        check_recording(self) < 0)
        return NULL;
    recoup_exit exit = {.witness = self->leaf_count, .saved_bytes = self->saved_bytes};
    recoup_id *results = PyMem_Malloc(PyList_Size(tensors) * sizeof *results);
    if (!results) return PyErr_NoMemory();
    self->has_effects = false; /* the caller has weighed the effects so far; results may add more */
    if (weights_find_state(self) == 0)
        (void)list_results(self, tensors, results, &exit.result_count);
    exit.results = results;
    if (rerunnable && self->has_opaque && !self->has_effects) exit.flags |= RECOUP_RERUNNABLE;
    exit.can_rerun_later = (exit.flags & RECOUP_RERUNNABLE) != 0;
    if (communicates || self->communicates) exit.flags |= RECOUP_COMMUNICATES;
    int status = end_tape(self, &exit);
    PyMem_Free(results);
    return status < 0 ? NULL
                      : Py_BuildValue("KNN", (unsigned long long)exit.structure,
                                      PyBool_FromLong(exit.rerun), PyBool_FromLong(exit.may_rerun));
}

static void call_dealloc(PyObject *object) {
    Call *self = (Call *)object;
    for (size_t i = 0; i < self->storages.count; i++) {
        Py_DECREF(self->storages.at[i].weak);
        weight_release(self->storages.at[i].weight);
    }
    for (size_t i = 0; i < self->values.count; i++) {
        geometry_clear(&self->values.at[i].view);
        Py_XDECREF(self->values.at[i].checksum);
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
    Py_XDECREF(self->held_arguments);
    Py_XDECREF((PyObject *)self->ledger);
    free_instance(object);
}

int add_call_type(PyObject *module) {
    static PyMethodDef methods[] = {
        {"begin", (PyCFunction)(void (*)(void))begin, METH_VARARGS | METH_KEYWORDS, NULL},
        {"add_inputs", add_inputs, METH_VARARGS, NULL},
        {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
        {"dispatch", dispatch, METH_VARARGS, NULL},
        {"record_function", record_function, METH_VARARGS, NULL},
        {"run_again", run_again, METH_O, NULL},
        {"takes_operations", takes_operations, METH_NOARGS, NULL},
        {"owns", owns, METH_O, NULL},
        {"checksum", checksum, METH_O, NULL},
        {"storage_checksum", storage_checksum, METH_O, NULL},
        {"keep", call_keep, METH_O, NULL},
        {"hold_arguments", hold_arguments, METH_VARARGS, NULL},
        {"discard_tape", discard_tape, METH_NOARGS, NULL},
        {"saves_storage_of", call_saves_storage_of, METH_O, NULL},
        {"serve_from", call_serve_from, METH_O, NULL},
        {"should_fall_back", should_fall_back, METH_NOARGS, NULL},
        {"note_rerun", note_rerun, METH_O, NULL},
        {"abandon", abandon, METH_NOARGS, NULL},
        {"pack", call_pack, METH_O, NULL},
        {"observe", observe, METH_O, NULL},
        {"expose", expose, METH_O, NULL},
        {"end", end, METH_VARARGS, NULL},
        {0},
    };
#define MEMBER(name, type, flags)                                                                  \
    {                                                                                              \
        #name, type, offsetof(Call, name), flags, NULL                                             \
    }
    static PyMemberDef members[] = {
        /* Python sets these before `begin`. */
        MEMBER(is_host, T_BOOL, 0),
        MEMBER(is_compiled, T_BOOL, 0),
        MEMBER(checks, T_BOOL, 0),
        MEMBER(checks_draws, T_BOOL, 0),
        MEMBER(checks_saves, T_BOOL, 0),
        MEMBER(verifies, T_BOOL, 0),
        MEMBER(holds_many_checksums, T_BOOL, 0),
        /* What the engine has decided, what the call has been seen to do, and which saved tensors
         * Python wants found or checked. */
        MEMBER(planned_way, T_INT, READONLY),
        MEMBER(way, T_INT, READONLY),
        MEMBER(wants_operations, T_BOOL, READONLY),
        MEMBER(may_rerun, T_BOOL, READONLY),
        MEMBER(is_unwatched, T_BOOL, 0),
        MEMBER(leaf_count, T_INT, 0),
        MEMBER(saved_bytes, T_LONGLONG, 0),
        MEMBER(finds_last_saves, T_BOOL, 0),
        MEMBER(last_save, T_INT, READONLY),
        MEMBER(previous_save, T_INT, READONLY),
        MEMBER(checked_save, T_INT, 0),
        MEMBER(other_checked_save, T_INT, 0),
        MEMBER(falls_back, T_BOOL, READONLY),
        MEMBER(writes_whole_argument, T_BOOL, READONLY),
        MEMBER(changes_state, T_BOOL, 0),
        MEMBER(communicates, T_BOOL, READONLY),
        MEMBER(has_atomics, T_BOOL, READONLY),
        MEMBER(has_effects, T_BOOL, READONLY),
        MEMBER(has_opaque, T_BOOL, READONLY),
        {0},
    };
#undef MEMBER
    static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew},
                                  {Py_tp_members, members},
                                  {Py_tp_dealloc, call_dealloc},
                                  {Py_tp_methods, methods},
                                  {0}};
    static PyType_Spec spec = {"recoup._engine.Call", sizeof(Call), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    if (add_type(module, &spec, &binding.Call) < 0 || add_shortcut_functions(module) < 0) return -1;
    return add_intercept_functions(module);
}
