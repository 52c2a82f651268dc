"""What a frozen program needs that PyInstaller cannot see in its imports."""

from PyInstaller.utils.hooks import collect_dynamic_libs, collect_submodules

# Most modules are imported by name. This leaves out the hooks for PyInstaller and pytest.
hiddenimports = collect_submodules("deform_compat", lambda name: ".py" not in name)
hiddenimports += ["torchvision._C_stable"]  # PyInstaller knows only its older name, _C
binaries = collect_dynamic_libs("deform_compat", search_patterns=["_kernel_*"])
# Triton and TorchScript read source, and the supplied extensions are loaded from their files.
module_collection_mode = "pyz+py"
