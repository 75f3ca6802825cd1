# make install, uninstall and dist. Nothing installed records PREFIX, so an installation can be moved.

PREFIX ?= /usr/local
TOOLS := $(COMM_RUN) $(STATUS_TOOL) $(BUILD)/bin/comm-topo $(TUNE_TOOL)
PACKAGE_FILES := $(patsubst %.in,$(BUILD)/%,$(wildcard packaging/*.in))

# Calls $(1) with each folder under PREFIX, its files' mode or "link", and its files. The loader
# does not search lib/libcomm, so the drop-in never shadows a system NCCL.
define for_each_folder
$(call $(1),bin,755,$(TOOLS))
$(call $(1),include,644,$(wildcard include/*.h))
$(call $(1),include/comm,644,$(wildcard include/comm/*.h))
$(call $(1),lib,644,$(STATIC_LIBRARY) $(SHARED_LIBRARY).$(VERSION))
$(call $(1),lib,link,$(SHARED_LIBRARY) $(SHARED_LIBRARY).$(VERSION_MAJOR))
$(call $(1),lib/libcomm,644,$(DROP_IN) $(DROP_IN_ALIAS))
$(call $(1),lib/pkgconfig,644,$(filter %.pc,$(PACKAGE_FILES)))
$(call $(1),lib/cmake/comm,644,$(filter %.cmake,$(PACKAGE_FILES)))
$(call $(1),libexec/libcomm,755,$(BENCH_DRIVER) $(BENCH_OTHERS) $(BENCH_MODULES))
$(call $(1),libexec/libcomm,link,$(BENCH_SIBLINGS:%=$(BUILD)/bench/%))
$(call $(1),share/doc/libcomm,644,LICENSE README.md CHANGELOG.md CONTRIBUTING.md)
$(call $(1),share/doc/libcomm/docs,644,$(wildcard docs/*.md docs/*.svg docs/*.png))
$(call $(1),share/doc/libcomm/docs/performance,644,$(wildcard docs/performance/*))
$(call $(1),share/doc/libcomm/examples,644,$(wildcard examples/*.*))
endef
OWN_FOLDERS := include/comm lib/libcomm lib/cmake/comm libexec/libcomm \
	$(addprefix share/doc/libcomm,/docs/performance /docs /examples /)

installed = "$(DESTDIR)$(PREFIX)/$(1)"
copy_files = $(Q)$(if $(filter link,$(2)),cp -Pf,install -D -m $(2)) -t $(call installed,$(1)) $(3)
remove_files = $(Q)rm -f $(foreach file,$(notdir $(3)),$(call installed,$(1)/$(file)))

.PHONY: install uninstall dist version

install: all $(PACKAGE_FILES)
	$(call for_each_folder,copy_files)
	@echo Installed libcomm $(VERSION) in $(call installed,)

uninstall:
	$(call for_each_folder,remove_files)
	$(Q)rmdir $(foreach folder,$(OWN_FOLDERS),$(call installed,$(folder))) 2>/dev/null || true

$(BUILD)/packaging/%: packaging/%.in include/comm.h mk/library.mk
	$(call say,GEN)
	$(Q)sed -e 's/@VERSION@/$(VERSION)/; s/@VERSION_MAJOR@/$(VERSION_MAJOR)/' \
		-e 's|@LIBS@|$(LIBRARY_LIBS) -pthread|' $< >$@

dist:
	@mkdir -p $(BUILD)
	git archive --prefix=libcomm-$(VERSION)/ -o $(BUILD)/libcomm-$(VERSION).tar.gz HEAD

version:
	@echo $(VERSION)
