#include "ext/types/profile_columns.h"

static PyObject *cell_to_number(const column *field, const void *row) {
    const void *cell = (const char *)row + field->offset;
    switch (field->type) {
    case COLUMN_BOOL:
        return PyBool_FromLong(*(const bool *)cell);
    case COLUMN_INT32:
        return PyLong_FromLong(*(const int32_t *)cell);
    case COLUMN_UINT32:
        return PyLong_FromUnsignedLong(*(const uint32_t *)cell);
    case COLUMN_INT64:
        return PyLong_FromLongLong(*(const int64_t *)cell);
    default:
        return PyFloat_FromDouble(*(const double *)cell);
    }
}

int dict_put(PyObject *dict, const char *name, PyObject *item) {
    int status = item ? PyDict_SetItemString(dict, name, item) : -1;
    Py_XDECREF(item);
    return status;
}

PyObject *list_from_column(const table *kind, const column *field, const void *rows, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *number = cell_to_number(field, (const char *)rows + (i * kind->row_bytes));
        if (!number || PyList_SetItem(list, (Py_ssize_t)i, number) < 0) Py_CLEAR(list);
    }
    return list;
}

PyObject *columns_from_rows(const table *kind, const void *rows, size_t count) {
    PyObject *dict = PyDict_New();
    for (const column *field = kind->columns; dict && field->name; field++)
        if (dict_put(dict, field->name, list_from_column(kind, field, rows, count)) < 0)
            Py_CLEAR(dict);
    return dict;
}

PyObject *dict_from_row(const table *kind, const void *row) {
    PyObject *dict = PyDict_New();
    for (const column *field = kind->columns; dict && field->name; field++)
        if (dict_put(dict, field->name, cell_to_number(field, row)) < 0) Py_CLEAR(dict);
    return dict;
}

/* Whether the number is in range is for the caller to check. */
static bool number_to_cell(const column *field, PyObject *item, void *row) {
    void *cell = (char *)row + field->offset;
    if (field->type == COLUMN_DOUBLE)
        *(double *)cell = PyFloat_AsDouble(item);
    else if (field->type == COLUMN_INT64)
        *(int64_t *)cell = PyLong_AsLongLong(item);
    else if (field->type == COLUMN_BOOL)
        *(bool *)cell = PyObject_IsTrue(item) > 0;
    else
        *(uint32_t *)cell = (uint32_t)PyLong_AsLongLong(item);
    return !PyErr_Occurred();
}

bool row_from_attributes(const column *fields, PyObject *object, void *row) {
    bool ok = true;
    for (const column *field = fields; ok && field->name; field++) {
        PyObject *item = PyObject_GetAttrString(object, field->name);
        ok = item && number_to_cell(field, item, row);
        Py_XDECREF(item);
    }
    return ok;
}

static bool read_column(const table *kind, const column *field, PyObject *list, char *rows,
                        Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!item || !number_to_cell(field, item, rows + (i * kind->row_bytes))) return false;
    }
    return true;
}

void *rows_from_columns(const table *kind, PyObject *holder, int32_t *count) {
    PyObject *columns = PyMapping_GetItemString(holder, kind->name);
    char *rows = NULL;
    bool ok = columns != NULL;
    for (const column *field = kind->columns; ok && field->name; field++) {
        PyObject *list =
            *field->name ? PyMapping_GetItemString(columns, field->name) : Py_NewRef(columns);
        if (list && !rows && (*count = (int32_t)PyList_Size(list)) >= 0) {
            rows = rc_calloc(*count, kind->row_bytes);
            if (!rows) PyErr_NoMemory();
        }
        ok = list && rows && read_column(kind, field, list, rows, *count);
        Py_XDECREF(list);
    }
    Py_XDECREF(columns);
    if (ok) return rows;
    rc_free(rows);
    return NULL;
}
