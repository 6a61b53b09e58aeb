#include "ext/tape/weight.h"

#include "ext/base/dense.h"
#include "ext/tape/call.h"

enum { SMALL_WEIGHT_BYTES = 128 << 10 };

/* A subclass's __torch_function__ must not see what the binding does. */
static PyObject *plain_data(const weight *self) {
    if ((PyObject *)Py_TYPE(self->parameter) == TORCH(Parameter)) return Py_NewRef(self->parameter);
    return call_alias(self->parameter);
}

static int ask_about(Call *call, weight *self) {
    if (!call->asks_about_weights) return 0;
    int is_gathered_briefly = 0;
    int is_too_large = 0;
    PyObject *answer = METHOD(call, examine_weight, self->parameter);
    int parsed = answer && PyArg_ParseTuple(answer, "pp", &is_gathered_briefly, &is_too_large);
    self->is_gathered_briefly = is_gathered_briefly;
    self->is_too_large_to_copy = is_too_large;
    Py_XDECREF(answer);
    return parsed ? 0 : -1;
}

static int examine(Call *call, weight *self, PyObject *data) {
    if (geometry_read(data, &self->layout) < 0 ||
        !(self->device = PyObject_GetAttr(data, NAME(device))))
        return -1;
    self->version = tensor_version(data);
    long long bytes = geometry_span_bytes(&self->layout);
    self->is_small = bytes <= SMALL_WEIGHT_BYTES && geometry_is_dense(&self->layout) &&
                     range_of(&self->layout).from == 0 && !self->layout.conjugate;
    return ask_about(call, self);
}

weight *weight_new(Call *call, PyObject *parameter, PyObject *weak_storage, uint64_t storage_id) {
    weight *self = PyMem_Malloc(sizeof *self);
    if (!self) {
        PyErr_NoMemory();
        return NULL;
    }
    *self = (weight){.references = 1,
                     .parameter = Py_NewRef(parameter),
                     .storage = Py_NewRef(weak_storage),
                     .storage_id = storage_id};
    call->aside++;
    PyObject *data = plain_data(self);
    int status = data ? examine(call, self, data) : -1;
    Py_XDECREF(data);
    call->aside--;
    if (status == 0) return self;
    weight_release(self);
    return NULL;
}

weight *weight_share(weight *self) {
    if (self) self->references++;
    return self;
}

void weight_release(weight *self) {
    if (!self || --self->references) return;
    Py_DECREF(self->parameter);
    Py_DECREF(self->storage);
    Py_XDECREF(self->device);
    Py_XDECREF(self->checksum);
    geometry_clear(&self->layout);
    if (self->backup) buffer_free(self->backup);
    PyMem_Free(self);
}

static int has_same_storage(const weight *self, PyObject *data) {
    if (self->storage_id && is_dense(data))
        return dense_storage_id(data) == self->storage_id && is_alive(self->storage);
    PyObject *storage = METHOD0(data, untyped_storage);
    PyObject *expected = storage ? PyObject_CallNoArgs(self->storage) : NULL;
    int same = expected ? storage == expected : -1;
    Py_XDECREF(expected);
    Py_XDECREF(storage);
    return same;
}

static int is_in_place(const weight *self, PyObject *data) {
    int same = has_same_storage(self, data);
    if (same <= 0) return same;
    geometry view;
    if (geometry_read(data, &view) < 0) return -1;
    same = view.dtype == self->layout.dtype && range_of(&view).from == range_of(&self->layout).from;
    geometry_clear(&view);
    long long bytes = same ? storage_size(data) : 0;
    return bytes < 0 ? -1 : same && bytes >= range_of(&self->layout).until;
}

static int back_up(Call *call, weight *self) {
    call->aside++;
    PyObject *data = plain_data(self);
    int status = data ? is_in_place(self, data) : -1;
    if (status > 0) {
        PyObject *copy = self->is_small ? METHOD0(data, clone) : CALL(TORCH(copy_storage), data);
        self->backup = buffer_new(call, copy, self->is_small ? &self->layout : NULL);
        status = self->backup ? 0 : -1;
    }
    call->aside--;
    Py_XDECREF(data);
    return status;
}

static int take_checksum(Call *call, weight *self) {
    if (self->checksum || !call->checks) return 0;
    PyObject *data = plain_data(self);
    self->checksum = data ? checksum_of_elements(call, data) : NULL;
    Py_XDECREF(data);
    return self->checksum ? 0 : -1;
}

int weight_note_replayed_from(Call *call, weight *self, bool is_matrix) {
    self->is_replayed_from = true;
    if (self->backup) return 0;
    return self->is_small && !is_matrix ? back_up(call, self) : take_checksum(call, self);
}

int weight_note_saved(Call *call, weight *self) { return take_checksum(call, self); }

int weight_prepare_for_write(Call *call, weight *self) {
    if (take_nothing(METHOD(call, note_written_weight, self->parameter)) < 0) return -1;
    return self->is_replayed_from && !self->backup ? back_up(call, self) : 0;
}

/* Marks the small weights that are state. Spectral norm gives its two vectors new storage in each
 * call. So does a hook that loads weights, but to most of the block's bytes, which tells the two
 * cases apart. */
int weights_find_state(Call *call) {
    long long rebound_bytes = 0;
    long long other_bytes = 0;
    for (size_t i = 0; i < call->storages.count; i++) {
        const weight *found = call->storages.at[i].weight;
        if (found)
            *(found->is_rebound_here ? &rebound_bytes : &other_bytes) +=
                geometry_span_bytes(&found->layout);
    }
    call->changes_state |= rebound_bytes > 0;
    for (size_t i = 0; rebound_bytes < other_bytes && i < call->storages.count; i++) {
        weight *found = call->storages.at[i].weight;
        if (!found || !found->is_rebound_here || !found->is_small) continue;
        PyObject *data = plain_data(found);
        int stays = data ? is_in_place(found, data) : -1;
        Py_XDECREF(data);
        if (stays < 0) return -1;
        found->is_state = stays;
    }
    return 0;
}

/* Raises unless `data` has the values that forward read. */
static int check_values(Call *call, const weight *self, PyObject *data, bool is_written) {
    const char *what = is_written ? "written weight" : "changed weight";
    int same = !is_written && !call->checks;
    if (self->checksum)
        same = checksums_match(call, self->checksum, checksum_of_elements(call, data), what);
    if (same) return same < 0 ? -1 : 0;
    return call_fail(call, what, Py_BuildValue("OO", self->layout.dtype, self->layout.size));
}

/* The parameter's data, laid out as in forward. Sets `*has_moved` if the data is no longer where it
 * was in forward. */
static PyObject *find_data(Call *call, const weight *self, bool *has_moved) {
    const geometry *layout = &self->layout;
    PyObject *data = plain_data(self);
    int in_place = data ? is_in_place(self, data) : -1;
    bool is_written = in_place >= 0 && tensor_version(data) != self->version;
    *has_moved = in_place == 0;
    if (in_place <= 0) Py_CLEAR(data);
    if (in_place == 0)
        data = METHOD(call, find_weight, self->parameter, layout->dtype, self->device, layout->size,
                      layout->stride);
    bool is_in_doubt = *has_moved || is_written || self->checksum;
    if (data && is_in_doubt && check_values(call, self, data, is_written) < 0) Py_CLEAR(data);
    return data;
}

/* Consumes `data`, which may be NULL after an error. */
static PyObject *view_of(view_maker *make, const weight *self, PyObject *data, bool has_moved,
                         const geometry *view) {
    if (!data) return NULL;
    PyObject *tensor = NULL;
    if (has_moved)
        tensor = CALL(TORCH(shifted_view), data, self->layout.offset, view->dtype, view->size,
                      view->stride, view->offset);
    else if (view->dtype == self->layout.dtype && !self->layout.conjugate)
        tensor = make(data, view);
    else
        tensor =
            CALL(TORCH(reinterpret), data, view->dtype, view->size, view->stride, view->offset);
    Py_DECREF(data);
    return with_bits(tensor, view);
}

PyObject *weight_for_ticket(Call *call, const weight *self, const geometry *view) {
    /* Plain training saves the parameter itself, and so sees its latest values. */
    if (self->is_state && tensor_version(self->parameter) == self->version) {
        if (!view) return Py_NewRef(self->parameter);
        if (self->backup) return buffer_view(self->backup, view);
    }
    bool has_moved = false;
    PyObject *data = find_data(call, self, &has_moved);
    /* The view's version counter matters only if backward builds a graph (create_graph). */
    view_maker *make = call->retains ? strided_view : strided_view_for_replay;
    if (view) return view_of(make, self, data, has_moved, view);
    if (!data || has_moved) return data; /* the ticket gives it its class and attributes */
    Py_DECREF(data);
    return Py_NewRef(self->parameter);
}

PyObject *weight_for_replay(Call *call, const weight *self, const geometry *view) {
    if (self->backup) return buffer_view(self->backup, view);
    bool has_moved = false;
    PyObject *data = find_data(call, self, &has_moved);
    return view_of(strided_view_for_replay, self, data, has_moved, view);
}
