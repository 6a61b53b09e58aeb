/* The recoup_host callbacks that concern one call: holding, copying and allocating its values. */
#include "ext/tape/call.h"

static void *checked(Call *call, buffer *made) {
    if (!made) ledger_stash_error(call->ledger);
    return made;
}

/* Holds an alias of the argument as the caller passed it. The caller's writes bump that tensor's
 * version counter, while the operand may be its `.data`, which has a separate counter. */
static buffer *hold_argument(Call *call, const operand *o, PyObject *argument) {
    bool is_new = false;
    geometry view;
    int32_t storage = storage_find(call, argument, &is_new);
    if (storage < 0) return NULL;
    if (storage != o->storage) return buffer_new(call, call_alias(o->tensor), &o->view);
    if (geometry_read(argument, &view) < 0) return NULL;
    buffer *made = buffer_new(call, call_alias(argument), &view);
    geometry_clear(&view);
    return made;
}

static buffer *hold_operand(Call *call, const operand *o) {
    if (o->needs_copy) return buffer_new(call, CALL(TORCH(copy_view), o->tensor), &o->view);
    bool is_replayed = call->wants_operations || call->may_rerun;
    PyObject *argument = is_replayed ? call->storages.at[o->storage].argument : NULL;
    bool is_other = argument && argument != o->tensor;
    buffer *made = is_other ? hold_argument(call, o, argument)
                            : buffer_new(call, call_alias(o->tensor), &o->view);
    if (!made) return NULL;
    made->storage = o->storage;
    made->is_common = argument && call->storages.at[o->storage].is_shared;
    if (o->version_alias && !is_other) {
        made->is_lent = true;
        *o->version_alias = Py_NewRef(made->tensor);
    }
    return made;
}

static void *hold(void *context, void *tensor) {
    Call *call = context;
    call->aside++;
    call->hold_count++;
    buffer *made = hold_operand(call, tensor);
    call->aside--;
    return checked(call, made);
}

static void *copy(void *context, void *object) {
    Call *call = context;
    buffer *source = object;
    call->aside++;
    buffer *made = source->is_common
                       ? buffer_new(call, METHOD(call, copy_common, source->tensor), NULL)
                       : buffer_copy(source);
    call->aside--;
    return checked(call, made);
}

static void *allocate(void *context, size_t bytes, size_t page_offset) {
    Call *call = context;
    PyObject *tensor = PyObject_CallFunction(TORCH(allocate), "Onn", call->ledger->nothing,
                                             (Py_ssize_t)bytes, (Py_ssize_t)page_offset);
    return checked(call, buffer_new(call, tensor, NULL));
}

static void *address(void *object) {
    const buffer *self = object;
    PyObject *number = CALL(TORCH(address), self->tensor);
    void *data = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    if (PyErr_Occurred()) ledger_stash_error(self->call->ledger);
    return data;
}

static int has_other_users(const buffer *held) {
    if (held->storage == RECOUP_NONE) return 0;
    PyObject *storage = METHOD0(held->tensor, untyped_storage);
    PyObject *pointer = storage ? PyObject_GetAttr(storage, TORCH(pointer_name)) : NULL;
    long long users = pointer ? take_integer(CALL(TORCH(use_count), pointer)) : -1;
    Py_XDECREF(pointer);
    Py_XDECREF(storage);
    return users < 0 ? -1 : users > 2; /* the buffer's tensor, and `storage` itself */
}

/* Whether the bytes that replays read have changed. The engine first asks when the call ends, which
 * only takes a checksum. Once the user's code has released the storage, nothing can write to it, so
 * the next comparison is the last. */
static int has_other_bytes(buffer *self) {
    Call *call = self->call;
    bool is_first = !self->has_been_asked;
    self->has_been_asked = true;
    if (self->storage == RECOUP_NONE || !(is_first ? call->checks : self->checksum != NULL))
        return 0;
    byte_range read = call->storages.at[self->storage].read;
    int is_in_use = read.from < read.until ? has_other_users(self) : 0;
    if (is_in_use < 0 || (is_first && !is_in_use)) return is_in_use;
    PyObject *expected = self->checksum;
    PyObject *found = checksum_of_range(call, self->tensor, read);
    self->checksum = is_in_use ? Py_XNewRef(found) : NULL;
    int same = found ? 1 : -1;
    if (expected)
        same = checksums_match(call, expected, found, "changed input");
    else
        Py_XDECREF(found);
    Py_XDECREF(expected);
    return same < 0 ? -1 : !same;
}

static bool is_changed(void *object) {
    buffer *self = object;
    long long before = self->version;
    self->version = tensor_version(self->tensor);
    /* On a GPU a comparison is read after backward, and would raise an error for a write that the
     * version counter has already shown. */
    if (self->version != before) Py_CLEAR(self->checksum);
    int differs = has_other_bytes(self);
    /* This is asked while memory is being freed. A device too full for a checksum is no sign of a
     * write, so the version counter alone has to tell, as it does for PyTorch's checkpoint. */
    if (differs < 0 && PyErr_ExceptionMatches(TORCH(OutOfMemoryError))) {
        PyErr_Clear();
        differs = 0;
    }
    if (differs < 0) ledger_stash_error(self->call->ledger);
    return differs != 0 || self->version != before;
}

static bool is_in_use(void *context, recoup_id value, void *held) {
    Call *call = context;
    if ((size_t)value >= call->values.count) return true;
    int32_t storage = call->values.at[value].storage;
    if (storage == RECOUP_NONE) return false;
    int in_use = held ? has_other_users(held) : is_alive(call->storages.at[storage].weak);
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

static void drop_saves(void *context) {
    Call *call = context;
    call->falls_back = call->held_arguments != NULL;
    call_settle_tickets(call);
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
    host->drop_saves = drop_saves;
}
