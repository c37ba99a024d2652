//! The public suite behind cache-tests.fyi. Its results must be exactly those in the docs.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Levee, succeeds};

const PACKAGE: &str = "http-cache-tests@0.4.5";
const DOCUMENTED: &str = include_str!("../../docs/cache-tests.md");

const SETTINGS: &str = "
origin.api.breaker = false
defaults.credentials = 'if_public'
defaults.set_cookie = 'strip'
defaults.heuristic_freshness = true
";

#[test]
fn the_public_suite_fails_only_where_the_docs_say() {
    let suite = Suite::install();
    let origin = suite.serve();
    let settings = format!("origin.api.url = '{}'{SETTINGS}", origin.url);
    let levee = Levee::configured("cache-tests", &settings);
    let report = suite.run(&format!("http://{}", levee.address));

    let listed: BTreeSet<_> = (DOCUMENTED.lines())
        .filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0))
        .collect();
    let failed: BTreeSet<_> = (report.of_kind("required").chain(report.of_kind("optimal")))
        .filter(|id| !report.passed(id))
        .collect();
    let newly_failing: Vec<_> = (failed.difference(&listed))
        .map(|&id| format!("{id}: {}", report.results[id]))
        .collect();
    let newly_passing: Vec<_> = listed.difference(&failed).collect();
    assert!(
        newly_failing.is_empty() && newly_passing.is_empty(),
        "failing, and not in docs/cache-tests.md: {newly_failing:#?}\n\
         listed there, and not failing: {newly_passing:#?}"
    );

    for kind in ["required", "optimal"] {
        let passed = report.of_kind(kind).filter(|id| report.passed(id)).count();
        let figure = format!("{passed} of {} {kind}", report.of_kind(kind).count());
        assert!(DOCUMENTED.contains(&figure), "the docs should say {figure}");
    }
}

/// The folder of the installed package.
struct Suite(PathBuf);

impl Suite {
    fn install() -> Self {
        let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache-tests");
        succeeds(
            Command::new("npm")
                .args(["install", PACKAGE, "--ignore-scripts", "--no-package-lock"])
                .args(["--prefer-offline", "--no-audit", "--prefix"])
                .arg(&prefix),
        );
        Self(prefix.join("node_modules/http-cache-tests"))
    }

    fn serve(&self) -> SuiteOrigin {
        // The server takes a port but no address, and would listen on every interface.
        let on_loopback = "import { Server } from 'node:http';
            const { listen } = Server.prototype;
            Server.prototype.listen = function () { return listen.call(this, 0, '127.0.0.1') };
            await import('./server/server.mjs')";
        let mut process = (self.evaluate(on_loopback))
            .env("npm_config_protocol", "http")
            .env("npm_config_port", "0")
            .env("npm_config_pidfile", "server.pid")
            .stdout(Stdio::piped())
            .spawn()
            .expect("node should be installed; scripts/test does that");
        let mut log = BufReader::new(process.stdout.take().unwrap());
        let mut greeting = String::new();
        log.read_line(&mut greeting).unwrap();
        thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        let url = greeting.trim().replace("Listening on ", "");
        let origin = SuiteOrigin { process, url };
        assert!(origin.url.starts_with("http://127.0.0.1:"), "{greeting}");
        origin
    }

    fn run(&self, proxy: &str) -> Report {
        let catalogue = "import groups from './tests/index.mjs';
            console.log(JSON.stringify(groups.flatMap(group => group.tests)))";
        Report {
            cases: json_of(&mut self.evaluate(catalogue)),
            results: json_of(
                (self.node().arg("cli.mjs"))
                    .env("npm_config_base", proxy)
                    .env("npm_package_config_id", ""),
            ),
        }
    }

    fn evaluate(&self, script: &str) -> Command {
        let mut node = self.node();
        node.args(["--input-type=module", "--eval", script]);
        node
    }

    fn node(&self) -> Command {
        let mut node = Command::new("node");
        node.current_dir(&self.0);
        node
    }
}

/// The suite's server, killed when dropped.
struct SuiteOrigin {
    process: Child,
    url: String,
}

impl Drop for SuiteOrigin {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

struct Report {
    cases: Vec<Case>,
    /// `true`, or what went wrong.
    results: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct Case {
    id: String,
    kind: Option<String>,
    #[serde(default)]
    depends_on: Vec<String>,
    #[serde(default)]
    browser_only: bool,
}

impl Report {
    fn of_kind(&self, kind: &str) -> impl Iterator<Item = &str> {
        (self.cases.iter())
            .filter(move |case| case.kind.as_deref().unwrap_or("required") == kind)
            .filter(|case| !case.browser_only)
            .map(|case| case.id.as_str())
    }

    /// As in the suite's own summary, a test fails with any test that it depends on.
    fn passed(&self, id: &str) -> bool {
        let case = self.cases.iter().find(|case| case.id == id).unwrap();
        self.results[id] == true && case.depends_on.iter().all(|id| self.passed(id))
    }
}

fn json_of<T: DeserializeOwned>(command: &mut Command) -> T {
    serde_json::from_str(&succeeds(command)).unwrap()
}
