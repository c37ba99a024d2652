//! What clients make of a URL that someone has typed.

use std::collections::BTreeSet;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// A URL or target as a browser sends it (the WHATWG URL standard's percent-encode sets).
pub fn as_browser_sends(url: &str) -> String {
    escaped(url, PATH, QUERY)
}

/// A target as it was typed, with only the escapes that it must have, and as a browser sends it.
pub fn spellings(target: &str) -> BTreeSet<String> {
    [
        target.to_owned(),
        escaped(target, LEAST, LEAST),
        as_browser_sends(target),
    ]
    .into()
}

fn escaped(url: &str, in_path: &'static AsciiSet, in_query: &'static AsciiSet) -> String {
    let (path, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    (utf8_percent_encode(path, in_path).chain(utf8_percent_encode(query, in_query))).collect()
}

const LEAST: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');
const PATH: &AsciiSet = &LEAST.add(b'`').add(b'{').add(b'}');
const QUERY: &AsciiSet = &LEAST.add(b'\'');
