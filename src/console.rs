//! Lines for a person. Unlike `println!`, these let work go on after a reader such as `head` has left.

use std::{
    fmt::Display,
    io::{self, Write},
};

pub fn say(line: impl Display) {
    writeln!(io::stdout(), "{line}").ok();
}

/// On standard error.
pub fn remark(line: impl Display) {
    writeln!(io::stderr(), "{line}").ok();
}
