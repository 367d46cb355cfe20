//! The shared library. Its code is the `datrail` crate's, and its exports are in `libdat2.map`.

extern crate datrail;
