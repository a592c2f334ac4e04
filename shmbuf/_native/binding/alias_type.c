/* Alias: a range of an arena, mapped a second time at an address of its own. Arrays that view it
 * can be moved to private memory, while the arena's own mapping stays as it is. */
#include "exports.h"

#include "mapping.h"

#include "../memory/alias.h"

/* The bytes are `size` from `data` on, within the pages. */
typedef struct {
    PyObject ob_base;
    struct page_range pages;
    char *data;
    size_t size;
    char *copy_of; /* the start of the pages that it can replace, if it is a copy */
} Alias;

static PyObject *alias_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Mapping *mapping;
    Py_ssize_t offset, size;
    char *start;
    Alias *self;
    if (!PyArg_ParseTuple(args, "O!nn", mapping_type, &mapping, &offset, &size) ||
        !(start = mapping_at(mapping, (size_t)offset, MAX((size_t)size, 1), 1)) ||
        !(self = (Alias *)PyType_GenericAlloc(type, 0))) {
        return NULL;
    }
    self->size = (size_t)size;
    if (!(self->data = alias_map(start, MAX(self->size, 1), &self->pages))) {
        raise_from("mremap");
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void alias_dealloc(Alias *self) {
    alias_unmap(&self->pages);
    free_instance((PyObject *)self);
}

static int alias_export(Alias *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->data, (Py_ssize_t)self->size, 0, flags);
}

/* () -> an alias of private memory with the same bytes. It keeps the GIL, so that Python code in
 * other threads does not write in the middle. */
static PyObject *alias_copy(Alias *self, PyObject *unused) {
    struct private_copy made;
    Alias *copy = (Alias *)PyType_GenericAlloc(Py_TYPE((PyObject *)self), 0);
    if (!copy) {
        return NULL;
    }
    if (!private_copy_begin(&made, self->data, self->data + MAX(self->size, 1), self->size)) {
        raise_from("mmap");
        Py_DECREF(copy);
        return NULL;
    }
    private_copy_add(&made, self->data, self->size);
    copy->pages = made.pages;
    copy->copy_of = made.target;
    copy->data = made.pages.start + (self->data - made.target);
    copy->size = self->size;
    return (PyObject *)copy;
}

/* (copy) -> None. Moves the copy's pages to this alias's addresses, and leaves the copy empty. */
static PyObject *alias_replace_with(Alias *self, PyObject *args) {
    Alias *copy;
    if (!PyArg_ParseTuple(args, "O!", Py_TYPE((PyObject *)self), &copy)) {
        return NULL;
    }
    if (!copy->pages.size || copy->copy_of != self->pages.start ||
        copy->pages.size != self->pages.size) {
        return PyErr_Format(PyExc_ValueError, "that is not an unused copy of this alias");
    }
    struct private_copy made = {copy->pages, copy->copy_of};
    copy->pages = (struct page_range){0};
    copy->size = 0;
    return private_copy_install(&made, &self->pages) ? Py_NewRef(Py_None) : raise_from("mremap");
}

/* () -> None. Replaces the pages by private zeros, so that they no longer hold the arena. */
static PyObject *alias_discard(Alias *self, PyObject *unused) {
    return alias_zero(&self->pages) ? Py_NewRef(Py_None) : raise_from("mmap");
}

static PyMethodDef methods[] = {
    METHOD("discard", alias_discard, METH_NOARGS),
    METHOD("copy", alias_copy, METH_NOARGS),
    METHOD("replace_with", alias_replace_with, METH_VARARGS),
    {0},
};

TYPE_SPEC(alias_spec, "Alias", Alias, 0, {Py_tp_new, alias_new}, {Py_tp_dealloc, alias_dealloc},
          {Py_tp_methods, methods}, {Py_bf_getbuffer, alias_export});
