# libcomm.so and libcomm.a.

LIBRARY_SOURCES := $(filter-out src/compat/% $(if $(KERNEL_LIBRARY),%/kernel_images.c), \
	$(sort $(shell find src -name '*.c')))
LIBRARY_OBJECTS := $(call objects_of,$(LIBRARY_SOURCES))
LIBRARY_LIBS := -lhwloc -lexpat -ldl -lm
STATIC_LIBRARY := $(BUILD)/lib/libcomm.a
SHARED_LIBRARY := $(BUILD)/lib/libcomm.so

# Every object with its internal names still visible, for the tests and the tools.
INTERNAL_LIBRARY := $(BUILD)/obj/libcomm_internal.a

all: $(STATIC_LIBRARY) $(SHARED_LIBRARY)

$(INTERNAL_LIBRARY): $(LIBRARY_OBJECTS)
	$(call say,AR)
	$(Q)rm -f $@ && $(AR) qcs $@ $^

# One object in which only the API is global, so that no internal name meets one of the program's.
$(STATIC_LIBRARY): $(LIBRARY_OBJECTS)
	$(call say,AR)
	$(Q)$(LD) -r $^ -o $(BUILD)/obj/libcomm.o && objcopy --localize-hidden $(BUILD)/obj/libcomm.o
	$(Q)rm -f $@ && $(AR) qcs $@ $(BUILD)/obj/libcomm.o

# nodelete: a rendezvous thread may outlive dlclose.
$(SHARED_LIBRARY).$(VERSION): $(LIBRARY_OBJECTS)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,libcomm.so.$(VERSION_MAJOR),-z,nodelete $^ $(LIBRARY_LIBS) -o $@

$(SHARED_LIBRARY): $(SHARED_LIBRARY).$(VERSION)
	$(Q)ln -sf $(<F) $@.$(VERSION_MAJOR) && ln -sf $(<F) $@

$(BUILD)/tests/host_build_test: private LDFLAGS += -Wl,--wrap=kernels_are_built
