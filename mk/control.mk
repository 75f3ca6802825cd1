# The manual of settings, and the fuzzers.

.PHONY: settings-manual
settings-manual: $(BUILD)/tests/settings_test
	$< --manual > docs/settings.md
