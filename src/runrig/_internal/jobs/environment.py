"""Which of a submitter's environment variables go with a job, and how its ports' are named.

The client and the queue both decide by this module.
"""

# These choose tools and libraries. They name places on the submitter's file system, or go with
# those that do, so they are no use in an image. A name that ends in `*` is a prefix.
_TOOLS = """
    PATH MANPATH INFOPATH LD_LIBRARY_PATH LD_RUN_PATH LIBRARY_PATH CPATH C_INCLUDE_PATH
    CPLUS_INCLUDE_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH CC CXX FC CFLAGS CXXFLAGS CPPFLAGS LDFLAGS
    LOCPATH TZDIR
    PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE VIRTUAL_ENV PYENV_ROOT PYENV_VERSION
    CONDA_PREFIX* CONDA_DEFAULT_ENV CONDA_EXE CONDA_PYTHON_EXE CONDA_SHLVL CONDA_ENVS_PATH
    CONDA_ENVS_DIRS CONDA_PKGS_DIRS CONDA_PROMPT_MODIFIER _CE_CONDA _CE_M MAMBA_EXE
    MAMBA_ROOT_PREFIX
    MODULEPATH MODULEPATH_ROOT MODULESHOME MODULES_* LOADEDMODULES _LMFILES_ __MODULES_* LMOD_*
    __LMOD_* _ModuleTable* BASH_FUNC_module%% BASH_FUNC__module_raw%% BASH_FUNC_ml%%
    EBROOT* EBVERSION* SPACK_ROOT SPACK_ENV
    CUDA_HOME CUDA_PATH CUDA_ROOT ROCM_PATH MKLROOT MPI_HOME I_MPI_ROOT OPAL_PREFIX
    JAVA_HOME CLASSPATH R_HOME R_LIBS* PERL5LIB JULIA_DEPOT_PATH JULIA_LOAD_PATH JULIA_PROJECT
    GOPATH GOROOT CARGO_HOME RUSTUP_HOME NODE_PATH GEM_HOME GEM_PATH MATLABPATH
"""
_LOCALE = "LANG LANGUAGE LC_* TZ"
_RESERVED = "RUNRIG_* MESOS_* TMPDIR CUDA_VISIBLE_DEVICES"
# These describe the submitter's shell or machine, and would be false in a task.
_OF_THE_SHELL = "HOME USER LOGNAME HOSTNAME PWD OLDPWD SHLVL _ LIBPROCESS_IP"
_PLACE_ENDINGS = ("PATH", "_HOME", "_ROOT", "_DIR", "_DIRS", "_PREFIX", "LD_PRELOAD")


class _Names:
    """A set of variables' names, in which `NAME*` stands for all that begin with NAME."""

    def __init__(self, words: str) -> None:
        self._exact = frozenset(words.split())
        self._prefixes = tuple(word[:-1] for word in self._exact if word.endswith("*"))

    def __contains__(self, name: str) -> bool:
        return name in self._exact or name.startswith(self._prefixes)


_tools, _locale = _Names(_TOOLS), _Names(_LOCALE)
_reserved, _of_the_shell = _Names(_RESERVED), _Names(_OF_THE_SHELL)


def is_carried(name: str) -> bool:
    """Return whether this variable goes with a job unasked."""
    return name in _tools or name in _locale


def may_be_carried(name: str) -> bool:
    """Return whether `--env-all`, or a pattern given to `--env`, can take this variable."""
    return name not in _reserved and name not in _of_the_shell


def suits_an_image(name: str) -> bool:
    """Return whether this variable is of use in an image, which lacks the submitter's files."""
    return name not in _tools and not name.endswith(_PLACE_ENDINGS)


def port_variable(port_name: str) -> str:
    """Return the name of the variable that tells a task the number of this port."""
    return "RUNRIG_PORT_" + port_name.upper().replace("-", "_")
