//! How origins are reached, and what routes send them.

use std::fs;

use crate::{config, folder, parse};

#[track_caller]
fn assert_told(text: &str, words: &str) {
    let report = parse(text).unwrap_err().to_string();
    assert!(report.contains(words), "{report}");
}

#[test]
fn mistakes_in_an_origins_servers_are_explained() {
    let empty = folder("origins").join("empty.pem");
    fs::write(&empty, "").unwrap();
    let empty_ca = format!("url = 'https://a.test'\nca = {empty:?}");
    for (settings, words) in [
        ("url = []", "from 1 to 256"),
        ("url = ['http://a', 'https://b']", "mixes http and https"),
        ("url = ['http://a', 'http://a:80']", "twice"),
        ("url = 'http://a'\nca = 'ca.pem'", "only to https"),
        ("url = 'https://a'\nca = 'absent.pem'", "cannot be read"),
        (&empty_ca, "no PEM certificate"),
        ("url = 'https://a'\ntls_name = 'a b'", "no certificate can"),
        ("url = 'http://a'\nhealth_check = {}", "needs `path`"),
    ] {
        assert_told(&format!("[origin.api]\n{settings}"), words);
    }
}

#[test]
fn a_ca_file_may_have_byte_order_marks() {
    let made = rcgen::generate_simple_self_signed(["a.test".to_owned()]).unwrap();
    let (pem, marked) = (made.cert.pem(), folder("origins").join("marked.pem"));
    fs::write(&marked, format!("\u{feff}{pem}\u{feff}{pem}")).unwrap();
    let config = config(&format!(
        "[origin.api]\nurl = 'https://a.test'\nca = {marked:?}\n\
         [fleet]\nredis = 'rediss://a.test'\nca_file = {marked:?}"
    ));
    assert_eq!(
        config.fleet.unwrap().tier.redis.ca,
        Some(pem.repeat(2).into())
    );
}

#[test]
fn edits_that_would_break_a_message_and_checks_that_cannot_work_are_refused() {
    for (settings, words) in [
        ("request_headers.set.Content-Length = '1'", "read the body"),
        ("request_headers.set.host = 'a'", "host_header"),
        ("response_headers.remove = ['connection']", "one connection"),
        ("response_headers.remove = ['vary']", "caches downstream"),
        ("auth_check.path = '/{id}'", "which the path lacks"),
        ("auth_check.path = 'auth'", "a path on the origin"),
        (
            "auth_check.path = '/a'\ncredentials = 'strip'",
            "remove `credentials`",
        ),
    ] {
        assert_told(&format!("[[route]]\npath = '/'\n{settings}"), words);
    }
}
