//! What clients make of a URL that someone has typed.

use std::collections::BTreeSet;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// A URL or target with the escapes that every browser adds.
pub fn as_browser_sends(url: &str) -> String {
    escaped(url, PATH, QUERY)
}

/// A target as it was typed, with only the escapes that it must have, and as each browser sends it.
pub fn spellings(target: &str) -> BTreeSet<String> {
    let sets = [
        (LEAST, LEAST),
        (PATH, QUERY),
        (NEWER_PATH, QUERY),
        (CHROMIUM_PATH, QUERY),
    ];
    let escaped = sets.map(|(in_path, in_query)| escaped(target, in_path, in_query));
    escaped.into_iter().chain([target.to_owned()]).collect()
}

fn escaped(url: &str, in_path: &'static AsciiSet, in_query: &'static AsciiSet) -> String {
    let (path, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    (utf8_percent_encode(path, in_path).chain(utf8_percent_encode(query, in_query))).collect()
}

const LEAST: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');
// The WHATWG URL standard's percent-encode sets. Its readers differ over `^` and `|`.
const PATH: &AsciiSet = &LEAST.add(b'`').add(b'{').add(b'}');
const NEWER_PATH: &AsciiSet = &PATH.add(b'^');
const CHROMIUM_PATH: &AsciiSet = &NEWER_PATH.add(b'|');
const QUERY: &AsciiSet = &LEAST.add(b'\'');
