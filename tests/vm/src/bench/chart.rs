//! Draws the manual's chart of the write pause.

use quanty_vm::witness::Testimony;

const PATH: &str = "docs/write-pause.svg";
const LEFT: f64 = 20.0;
const WIDTH: f64 = 680.0;

/// One row for each client, with a bar wherever writes were acknowledged. Time 0 is the start of its longest gap.
pub fn draw(rows: &[(&str, &Testimony)]) {
    let longest = rows.iter().map(|(_, it)| it.longest_gap.as_secs_f64()).fold(0.0, f64::max);
    let (first, last) = (-5.0, longest + 5.0);
    let x = |seconds: f64| LEFT + (seconds - first) / (last - first) * WIDTH;
    let (axis, mut shapes) = (20 + 60 * rows.len(), String::new());
    for (row, (name, testimony)) in rows.iter().enumerate() {
        let (began, top) = (testimony.longest_gap_began.unwrap(), 30 + 60 * row);
        let seconds =
            testimony.acknowledged.0.iter().map(|at| (*at - began).as_secs_f64() - (began - *at).as_secs_f64());
        let seconds: Vec<f64> = seconds.filter(|it| (first..last).contains(it)).collect();
        for run in seconds.chunk_by(|earlier, later| later - earlier < 0.1) {
            let (from, to) = (x(run[0]), x(run[run.len() - 1]));
            shapes +=
                &format!("<rect x='{from:.1}' y='{top}' width='{:.1}' height='26' fill='#2b7bba'/>\n", to - from + 0.3);
        }
        let (gap, failed) = (testimony.longest_gap.as_secs_f64(), testimony.failed_writes);
        shapes += &format!(
            "<text x='{LEFT}' y='{}'>{name}: a pause of {gap:.2} s, and {failed} failed writes</text>\n",
            top - 7
        );
    }
    for tick in (0..last as usize).step_by(10) {
        let at = x(tick as f64);
        shapes += &format!(
            "<path d='M{at:.1} {axis}v5' stroke='#666'/><text x='{at:.1}' y='{}' text-anchor='middle'>{tick} s</text>\n",
            axis + 20
        );
    }
    let chart = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{}' font-family='sans-serif' font-size='14' fill='#222'>\n\
         <rect width='100%' height='100%' fill='white'/><path d='M{LEFT} {axis}h{WIDTH}' stroke='#666'/>\n{shapes}</svg>\n",
        axis + 30
    );
    std::fs::write(PATH, chart).unwrap();
    println!("drew {PATH}");
}
