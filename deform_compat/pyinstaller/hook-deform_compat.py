"""What a frozen program needs that PyInstaller cannot see in its imports."""

from PyInstaller.utils.hooks import collect_dynamic_libs, collect_submodules

# These would draw PyInstaller and pytest into the program.
_ONLY_FOR_TOOLS = ("deform_compat.pyinstaller", "deform_compat.pytest_plugin")

# Most of our modules are imported by name, at run time.
hiddenimports = collect_submodules(
    "deform_compat", filter=lambda name: not name.startswith(_ONLY_FOR_TOOLS)
)
hiddenimports.append("torchvision._C_stable")  # PyInstaller knows only its older name, _C.
binaries = collect_dynamic_libs("deform_compat", search_patterns=["_kernel_*"])
# Triton and TorchScript read source, and the supplied extensions are loaded from their files.
module_collection_mode = "pyz+py"
