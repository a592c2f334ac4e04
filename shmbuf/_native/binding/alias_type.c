#include "alias_type.h"

#include "mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE ((size_t)2 << 20)

/* The bytes are `size` from `lead` on, within whole pages. */
typedef struct {
    PyObject ob_base;
    char *pages;
    size_t mapped, lead, size;
} Alias;

/* Maps private memory at an address that agrees with `like` modulo a huge page, so that huge pages
 * stay whole when they are moved from one to the other. */
static char *map_like(const char *like, size_t size, int protection) {
    char *room = mmap(NULL, size + HUGE_PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) {
        return NULL;
    }
    size_t lead = ((uintptr_t)like - (uintptr_t)room) % HUGE_PAGE;
    if (lead) {
        munmap(room, lead);
    }
    munmap(room + lead + size, HUGE_PAGE - lead);
    return room + lead;
}

/* An alias for those bytes, which has its addresses and not yet its contents. */
static Alias *alias_for(PyTypeObject *type, const char *start, size_t size, int protection) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    Alias *self = (Alias *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->size = size;
    self->lead = (uintptr_t)start % page;
    self->mapped = (self->lead + MAX(size, 1) + page - 1) / page * page;
    if (!(self->pages = map_like(start - self->lead, self->mapped, protection))) {
        raise_from("mmap");
        Py_CLEAR(self);
    }
    return self;
}

static PyObject *alias_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Mapping *mapping;
    Py_ssize_t offset, size;
    char *start;
    Alias *self;
    if (!PyArg_ParseTuple(args, "O!nn", mapping_type, &mapping, &offset, &size) ||
        !(start = mapping_at(mapping, (size_t)offset, MAX((size_t)size, 1), 1)) ||
        !(self = alias_for(type, start, (size_t)size, PROT_NONE))) {
        return NULL;
    }
    /* With an old size of 0, mremap maps the same shared pages again, whatever backs them. */
    char *pages = start - self->lead;
    if (mremap(pages, 0, self->mapped, MREMAP_MAYMOVE | MREMAP_FIXED, self->pages) == MAP_FAILED) {
        raise_from("mremap");
        Py_DECREF(self);
        return NULL;
    }
    /* Otherwise the pages would count twice in this process's RSS. Their contents stay. */
    madvise(pages, self->mapped, MADV_DONTNEED);
    return (PyObject *)self;
}

static void alias_dealloc(Alias *self) {
    if (self->pages) {
        munmap(self->pages, self->mapped);
    }
    free_instance((PyObject *)self);
}

static int alias_export(Alias *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->pages + self->lead,
                             (Py_ssize_t)self->size, 0, flags);
}

/* () -> an alias of private memory with the same bytes. It keeps the GIL, so that Python code in
 * other threads does not write in the middle. */
static PyObject *alias_copy(Alias *self, PyObject *unused) {
    const char *start = self->pages + self->lead;
    Alias *copy = alias_for(Py_TYPE((PyObject *)self), start, self->size, PROT_READ | PROT_WRITE);
    if (copy) {
        memcpy(copy->pages + copy->lead, start, self->size);
    }
    return (PyObject *)copy;
}

/* (copy) -> None. Moves the copy's pages to this alias's addresses, and leaves the copy empty. */
static PyObject *alias_replace_with(Alias *self, PyObject *args) {
    Alias *copy;
    if (!PyArg_ParseTuple(args, "O!", Py_TYPE((PyObject *)self), &copy)) {
        return NULL;
    }
    if (copy == self || !copy->pages || copy->mapped != self->mapped || copy->lead != self->lead) {
        return PyErr_Format(PyExc_ValueError, "that is not an unused copy of this alias");
    }
    if (mremap(copy->pages, copy->mapped, self->mapped, MREMAP_MAYMOVE | MREMAP_FIXED,
               self->pages) == MAP_FAILED) {
        return raise_from("mremap");
    }
    copy->pages = NULL;
    copy->mapped = copy->lead = copy->size = 0;
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    METHOD("copy", alias_copy, METH_NOARGS),
    METHOD("replace_with", alias_replace_with, METH_VARARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, alias_new},
    {Py_tp_dealloc, alias_dealloc},
    {Py_tp_methods, methods},
    {Py_bf_getbuffer, alias_export},
    {0},
};

PyType_Spec alias_spec = {"shmbuf._native.Alias", sizeof(Alias), 0, Py_TPFLAGS_DEFAULT, slots};
