//! Linker settings for the shared library.

fn main() {
    // `packaging/install` names the files to match.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,librdsd.so.0");
    // Threads run the library's code as they exit, so `dlclose` must leave it mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
