"""The system's shared libraries that Python packages load, and what supplies each.

Sources:
- Debian's names come from the file lists of the packages of Debian 12. Ubuntu takes its library
  packages from Debian.
- An RPM package provides each of its libraries under the name libNAME.so.N()(64bit), and dnf
  installs by such a name (its install-provides.feature tests). So Fedora needs no table.
- TorchCodec's README gives the conda command for FFmpeg. Its older releases support FFmpeg 4 to 7,
  and its newer ones 4 to 8. The other conda names were looked up on conda-forge.
- The libraries that OpenCV loads were read from the Linux wheels of opencv-python 5.1.0.95 and
  opencv-python-headless 4.10.0.84.
"""

import re
from typing import Optional, Tuple

from envdoctor.model.record import Record


class SystemLibrary(Record):
    """A group of shared libraries that are installed together."""

    title: str  # what to call it, or "" for the name of its file
    debian: Tuple[str, ...]
    conda: Optional[str] = None
    for_display: bool = False  # OpenCV needs it only to show images on a screen


def _alone(debian: str, conda: Optional[str] = None) -> SystemLibrary:
    return SystemLibrary("", (debian,), conda)


def _for_opencv(*debian: str) -> SystemLibrary:
    return SystemLibrary("", debian, for_display=True)


FFMPEG = SystemLibrary("FFmpeg", ("ffmpeg",), "ffmpeg<8")
CPP_RUNTIME = _alone("libstdc++6", "libstdcxx-ng")
_X11 = _for_opencv("libsm6", "libxext6", "libxrender1")
# The keys are file names without "lib" and without the ending.
LIBRARIES = {
    "GL": _for_opencv("libgl1", "libglib2.0-0"),  # OpenCV would ask for glib next
    **dict.fromkeys(("glib-2.0", "gthread-2.0", "gobject-2.0"), _for_opencv("libglib2.0-0")),
    **dict.fromkeys(("SM", "Xext", "Xrender"), _X11),
    "ICE": _for_opencv("libice6"),
    "X11": _for_opencv("libx11-6"),
    "xcb": _for_opencv("libxcb1"),
    **dict.fromkeys(("avutil", "avcodec", "avformat", "avfilter", "avdevice"), FFMPEG),
    **dict.fromkeys(("swscale", "swresample", "torchcodec"), FFMPEG),
    "stdc++": CPP_RUNTIME,
    "gomp": _alone("libgomp1", "libgomp"),
    "sndfile": _alone("libsndfile1", "libsndfile"),
    "EGL": _alone("libegl1"),
    "GLU": _alone("libglu1-mesa"),
    "OSMesa": _alone("libosmesa6"),
    "OpenGL": _alone("libopengl0"),
    "atomic": _alone("libatomic1"),
    "cairo": _alone("libcairo2"),
    "fontconfig": _alone("libfontconfig1"),
    "magic": _alone("libmagic1"),
    "mpi": _alone("libopenmpi-dev", "openmpi"),
    "numa": _alone("libnuma1"),
    "openblas": _alone("libopenblas0-pthread"),
    "openslide": _alone("libopenslide0"),
    "portaudio": _alone("libportaudio2"),
    "sqlite3": _alone("libsqlite3-0"),
    "tk8.6": _alone("libtk8.6"),
    "usb-1.0": _alone("libusb-1.0-0"),
    "vips": _alone("libvips42"),
    "vulkan": _alone("libvulkan1"),
    "xkbcommon": _alone("libxkbcommon0"),
    "zbar": _alone("libzbar0"),
}
# These come with torch, with NVIDIA's wheels or with its driver, and not from the distribution.
_OF_TORCH_OR_NVIDIA = re.compile(
    r"(torch(?!codec)|c10|caffe2|shm$|nccl|npp|nv|cu(da|blas|dnn|fft|rand|solver|sparse|pti|file))"
)
_HEADLESS = {
    "opencv-python": "opencv-python-headless",
    "opencv-contrib-python": "opencv-contrib-python-headless",
}
# Wheels that install a library into the environment, where the package that needs it looks first.
_IN_A_WHEEL = {"mpi": "mpich"}


def _stem(file: str) -> str:
    return re.sub(r"^lib", "", file.partition(".so")[0])


def library_named(file: str) -> Optional[SystemLibrary]:
    """Return what is known of a library such as libGL.so.1."""
    return LIBRARIES.get(_stem(file))


def is_torchs_or_nvidias(file: str) -> bool:
    return bool(_OF_TORCH_OR_NVIDIA.match(_stem(file)))


def wheel_without(distribution: str, library: str) -> Optional[str]:
    """Return a distribution with the same modules and versions that does not load the library."""
    known = library_named(library)
    return _HEADLESS.get(distribution) if known and known.for_display else None


def wheel_with(library: str) -> Optional[str]:
    """Return a distribution that supplies the library itself."""
    return _IN_A_WHEEL.get(_stem(library))
