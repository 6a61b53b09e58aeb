/* Arrays of the engine's structs, as Python sees them: a dict with one list for each field. */
#ifndef RECOUP_PROFILE_COLUMNS_H
#define RECOUP_PROFILE_COLUMNS_H

#include "ext/base/binding.h"

typedef enum column_type {
    COLUMN_BOOL,
    COLUMN_INT32,
    COLUMN_UINT32,
    COLUMN_INT64,
    COLUMN_DOUBLE
} column_type;

typedef struct column {
    const char *name; /* NULL after a table's last column */
    size_t offset;
    column_type type;
} column;

typedef struct table {
    const char *name;
    size_t row_bytes;
    const column *columns;
} table;

/* clang-format off */
#define COLUMN_AS(name, row, field)                                                                \
    {name, offsetof(row, field),                                                                   \
     _Generic(((row *)0)->field, bool: COLUMN_BOOL, int32_t: COLUMN_INT32,                         \
              uint32_t: COLUMN_UINT32, int64_t: COLUMN_INT64, double: COLUMN_DOUBLE)}
/* clang-format on */
#define COLUMN(row, field) COLUMN_AS(#field, row, field)

PyObject *columns_from_rows(const table *kind, const void *rows, size_t count);
PyObject *list_from_column(const table *kind, const column *field, const void *rows, size_t count);

/* A dict with one number for each field. */
PyObject *dict_from_row(const table *kind, const void *row);

/* Fills `row` from the attributes of `object`. Returns false with an exception set. */
bool row_from_attributes(const column *fields, PyObject *object, void *row);

/* Reads `holder[kind->name]`, which is a bare list if the table's only column has no name ("").
 * Returns rows to free with rc_free, or NULL with an exception. */
void *rows_from_columns(const table *kind, PyObject *holder, int32_t *count);

/* Consumes `item`, which may be NULL after an error. Returns -1 on an error. */
int dict_put(PyObject *dict, const char *name, PyObject *item);

#endif
