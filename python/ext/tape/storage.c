/* From tensors to storages, and from storages to weights and values. */
#include "base/hash.h"
#include "ext/base/dense.h"
#include "ext/tape/call.h"

enum { STORAGE_SLOTS = 1024 };
enum { RAW_WRITE = 0x5157, KERNEL_ALIGNMENT_BYTES = 256 /* as in storages.copy_view */ };

/* Forward-mode autograd makes tensors of zeros that have a storage, but no memory in it. */
static int check_has_memory(PyObject *tensor) {
    if (is_dense(tensor)) return 0;
    int is_hollow = take_truth(PyObject_CallMethodObjArgs(tensor, TORCH(is_zero_name), NULL));
    if (is_hollow > 0) PyErr_SetString(PyExc_RuntimeError, "the tensor has no memory");
    return is_hollow ? -1 : 0;
}

static int32_t find_by_object(Call *call, PyObject *tensor, bool *is_new) {
    PyObject *storage = METHOD0(tensor, untyped_storage);
    /* PyTorch keeps a storage's Python object for as long as the storage lives. */
    PyObject *weak = storage ? PyWeakref_NewRef(storage, NULL) : NULL;
    PyObject *number = weak ? PyDict_GetItemWithError(call->storage_numbers, weak) : NULL;
    int32_t index = number ? (int32_t)PyLong_AsLong(number) : -1;
    *is_new = !number;
    if (weak && !number && !PyErr_Occurred() && check_has_memory(tensor) == 0) {
        number = PyLong_FromSize_t(call->storages.count);
        if (!RC_RESERVE(call->storages, call->storages.count + 1))
            PyErr_NoMemory();
        else if (number && PyDict_SetItem(call->storage_numbers, weak, number) == 0) {
            index = (int32_t)call->storages.count++;
            call->storages.at[index] =
                (storage_info){.weak = Py_NewRef(weak), .value = RECOUP_NONE};
        }
        Py_XDECREF(number);
    }
    Py_XDECREF(weak);
    Py_XDECREF(storage);
    return index;
}

int32_t storage_find(Call *call, PyObject *tensor, bool *is_new) {
    /* Where each storage was last found, in any call. Guarded by the GIL. */
    static int32_t guesses[STORAGE_SLOTS];
    if (!is_dense(tensor)) return find_by_object(call, tensor, is_new);
    uint64_t id = dense_storage_id(tensor);
    int32_t *guess = &guesses[rc_mix(0, id) % STORAGE_SLOTS];
    *is_new = false;
    if ((size_t)*guess < call->storages.count && call->storages.at[*guess].id == id &&
        is_alive(call->storages.at[*guess].weak))
        return *guess;
    int32_t index = find_by_object(call, tensor, is_new);
    if (index >= 0) call->storages.at[ *guess = index].id = id;
    return index;
}

long long storage_bytes(const Call *call, PyObject *tensor) {
    int32_t index = 0;
    int64_t bytes = 0;
    if (is_dense(tensor) && dense_read_storage(tensor, &index, &bytes))
        return index == call->ledger->ordinal ? bytes : 0;
    PyObject *device = METHOD0(tensor, get_device);
    if (!device) return -1;
    if (take_integer(device) != call->ledger->ordinal) return 0; /* not this ledger's memory */
    return storage_size(tensor);
}

static bool is_known_as(const storage_info *info, const PyObject *parameter) {
    return info->weight && info->weight->parameter == parameter && !info->is_rewritten;
}

int storage_note_parameter(Call *call, int32_t storage, PyObject *parameter) {
    if (is_known_as(&call->storages.at[storage], parameter)) return 0;
    weight *found =
        weight_new(call, parameter, call->storages.at[storage].weak, call->storages.at[storage].id);
    if (!found) return -1;
    storage_info *info = &call->storages.at[storage];
    found->is_rebound_here = info->owner != parameter && !info->has_many_owners;
    weight_release(info->weight);
    info->weight = found;
    info->is_rewritten = false;
    return 0;
}

/* Notes the storage as the parameter's, unless the parameter has since been given other memory. */
static int note_if_still_there(Call *call, int32_t storage, PyObject *parameter) {
    bool is_new = false;
    int32_t its_storage = storage_find(call, parameter, &is_new);
    if (its_storage == storage) return storage_note_parameter(call, storage, parameter);
    if (its_storage < 0) return -1;
    storage_info *info = &call->storages.at[storage];
    if (!info->weight || info->weight->parameter != parameter) return 0;
    weight_release(info->weight);
    info->weight = NULL;
    return 0;
}

/* Some subclasses make a Parameter of every result, even of an activation. */
static int is_blocks_parameter(const Call *call, const storage_info *info, PyObject *tensor) {
    if (!is_parameter(tensor)) return 0;
    if ((PyObject *)Py_TYPE(tensor) == TORCH(Parameter) || !info->is_made_here) return 1;
    for (size_t i = 0; i < call->storages.count; i++)
        if (call->storages.at[i].owner == tensor) return 1;
    return 0;
}

/* Finds out which parameter, if any, the tensor is or views. */
static int note_parameter(Call *call, int32_t storage, PyObject *tensor) {
    const storage_info *info = &call->storages.at[storage];
    if (is_known_as(info, tensor)) return 0;
    /* This also serves `.data` and `detach()`, whose views have no base. */
    if (info->owner) {
        if (is_known_as(info, info->owner) && !is_parameter(tensor)) return 0;
        if (note_if_still_there(call, storage, info->owner) < 0) return -1;
        info = &call->storages.at[storage];
        if (is_known_as(info, info->owner)) return 0;
    }
    if (is_blocks_parameter(call, info, tensor))
        return storage_note_parameter(call, storage, tensor);
    PyObject *base = PyObject_GetAttr(tensor, TORCH(base_name));
    if (!base) return -1;
    PyObject *parameter = is_blocks_parameter(call, info, base) ? base : NULL;
    if (!parameter && info->weight) parameter = info->weight->parameter;
    int status = parameter && !is_known_as(info, parameter)
                     ? note_if_still_there(call, storage, parameter)
                     : 0;
    Py_DECREF(base);
    return status;
}

int operand_read(Call *call, PyObject *tensor, operand *found) {
    *found = (operand){.tensor = tensor, .value = RECOUP_NONE, .item = RECOUP_NONE};
    int is_plain = tensor_is_plain(tensor);
    if (is_plain <= 0) return is_plain;
    bool is_new = false;
    found->storage = storage_find(call, tensor, &is_new);
    if (found->storage < 0 || geometry_read(tensor, &found->view) < 0) {
        /* Sparse, nested and mkldnn tensors raise RuntimeError here. */
        if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) return -1;
        PyErr_Clear();
        return 0;
    }
    int noted = note_parameter(call, found->storage, tensor);
    if (noted < 0) {
        geometry_clear(&found->view);
        return -1;
    }
    found->weight = weight_share(call->storages.at[found->storage].weight);
    return 1;
}

void operand_clear(operand *self) {
    geometry_clear(&self->view);
    weight_release(self->weight);
    self->weight = NULL;
    Py_CLEAR(self->keyword);
}

void operands_truncate(operand_list *list, size_t count) {
    while (list->count > count) operand_clear(&list->at[--list->count]);
}

int value_add(Call *call, recoup_id value, value_info info) {
    if (!RC_RESERVE(call->values, (size_t)value + 1)) {
        geometry_clear(&info.view);
        Py_XDECREF(info.checksum);
        PyErr_NoMemory();
        return -1;
    }
    call->values.at[value] = info;
    call->values.count = (size_t)value + 1;
    if (info.storage != RECOUP_NONE) call->storages.at[info.storage].value = value;
    return 0;
}

int value_observe(Call *call, recoup_id value, PyObject *function, const geometry *view) {
    if (!call->observer) return 0;
    return take_nothing(
        PyObject_CallFunction(call->observer, "iOOO", value, function, view->dtype, view->size));
}

static int add_source(Call *call, operand *self, long long bytes, uint32_t flags, int32_t storage) {
    if (bytes < 0 || ledger_enter(call->ledger) < 0 ||
        ledger_leave(call->ledger,
                     recoup_tape_source(call->tape, self, bytes, flags, &self->value)) < 0)
        return -1;
    if (value_add(call, self->value, (value_info){.storage = storage, .is_opaque = true}) < 0)
        return -1;
    return value_observe(call, self->value, Py_None, &self->view);
}

int operand_turn_into_copy(operand *self) {
    long long lead_bytes = range_of(&self->view).from % KERNEL_ALIGNMENT_BYTES;
    PyObject *offset = PyLong_FromLongLong(lead_bytes / self->view.element_bytes);
    if (!offset) return -1;
    weight_release(self->weight);
    self->weight = NULL;
    Py_DECREF(self->view.offset);
    self->view.offset = offset;
    self->needs_copy = true;
    return 0;
}

/* An input that will be freed or changed before a replay becomes a value, which is copied if the
 * plan holds it. */
static int resolve_as_copy(Call *call, operand *self) {
    if (operand_turn_into_copy(self) < 0) return -1;
    return add_source(call, self, range_of(&self->view).until, 0, RECOUP_NONE);
}

int operand_overwrite(Call *call, operand *self, recoup_access access) {
    storage_info *storage = &call->storages.at[self->storage];
    recoup_input input = {storage->value, self, access, false};
    recoup_output output = {.tensor = self,
                            .bytes = storage_bytes(call, self->tensor),
                            .replaces = storage->value,
                            .opaque = true};
    if (output.bytes < 0 || ledger_enter(call->ledger) < 0) return -1;
    bool replayable = false;
    recoup_id op = RECOUP_NONE;
    recoup_status status =
        recoup_tape_before(call->tape, RAW_WRITE, RECOUP_OP_OTHER, &input, 1, &replayable, &op);
    if (status == RECOUP_OK) status = recoup_tape_after(call->tape, 0, &output, 1);
    if (ledger_leave(call->ledger, status) < 0) return -1;
    call->position = rc_mix(call->position, RAW_WRITE + input.value);
    call->has_opaque = true;
    self->value = output.value;
    if (value_add(call, self->value, (value_info){.storage = self->storage, .is_opaque = true}) < 0)
        return -1;
    return value_observe(call, self->value, Py_None, &self->view);
}

int operand_expose(Call *call, operand *self) {
    if (self->weight) return 0;
    call->has_opaque = true;
    recoup_id value = call->storages.at[self->storage].value;
    if (value == RECOUP_NONE) return 0;
    const value_info *info = &call->values.at[value];
    return info->is_opaque && !info->is_read ? 0 : operand_overwrite(call, self, RECOUP_WRITES);
}

static int note_raw_write(Call *call, PyObject *key) {
    call->knows_raw_writes = true;
    if (PyDict_SetItem(call->verdicts, key, Py_None) < 0) return -1;
    return PyDict_SetItem(call->verdicts, Py_None, Py_None);
}

/* Whether the value was written to without the dispatcher, as by a custom kernel. Either its
 * checksum shows that now, or an earlier call's did at the same operation. */
static int was_written_raw(Call *call, const operand *self) {
    const value_info *info = &call->values.at[self->value];
    if (info->is_opaque || call->verdicts == Py_None) return 0;
    bool has_checksum = info->checksum && (call->verifies || call->audits);
    if (!has_checksum && !call->knows_raw_writes) return 0;
    PyObject *key = PyLong_FromUnsignedLongLong(rc_mix(call->position, RAW_WRITE + self->value));
    int written = key ? PyDict_Contains(call->verdicts, key) : -1;
    if (written == 0 && has_checksum) {
        int same = checksums_match(call, info->checksum,
                                   checksum_of_range(call, self->tensor, WHOLE_STORAGE), NULL);
        written = same < 0 ? -1 : !same;
        if (written > 0 && note_raw_write(call, key) < 0) written = -1;
    }
    Py_XDECREF(key);
    return written;
}

int operand_resolve(Call *call, operand *self, bool is_replayed_from) {
    storage_info *storage = &call->storages.at[self->storage];
    self->needs_copy =
        is_replayed_from && (self->weight ? self->weight->is_gathered_briefly : self->needs_copy);
    if (self->needs_copy) return resolve_as_copy(call, self);
    if (self->weight) return 0;
    long long version = tensor_version(self->tensor);
    bool bumped = version > storage->version && !self->is_written &&
                  (storage->is_made_here || storage->is_argument || !call->wants_operations);
    storage->version = RC_MAX(storage->version, version + self->is_written);
    self->value = storage->value;
    if (self->value == RECOUP_NONE) {
        uint32_t flags =
            (storage->is_argument ? RECOUP_ARGUMENT : 0) | (storage->is_shared ? RECOUP_SHARED : 0);
        return add_source(call, self, storage_bytes(call, self->tensor), flags, self->storage);
    }
    call->has_effects |= bumped && storage->is_argument;
    int written = bumped || (call->values.at[self->value].is_blank && !self->is_written);
    if (!written) written = was_written_raw(call, self);
    return written > 0 ? operand_overwrite(call, self, RECOUP_WROTE) : written;
}

void operand_note_read(Call *call, const operand *self) {
    byte_range *read = &call->storages.at[self->storage].read;
    byte_range own = range_of(&self->view);
    if (read->from == read->until) *read = own;
    *read = (byte_range){RC_MIN(read->from, own.from), RC_MAX(read->until, own.until)};
}
