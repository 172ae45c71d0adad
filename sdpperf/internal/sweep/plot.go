package sweep

import (
	"bytes"
	"fmt"
	"image/color"
	"math"
	"slices"
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgimg"
	"gonum.org/v1/plot/vg/vgsvg"

	"rdmastor/sdpperf/internal/measure"
)

// A Format is a kind of image file.
type Format string

// The formats, by their extensions.
const (
	PNG Format = "png"
	SVG Format = "svg"
)

const (
	plotWidth, plotHeight = 9 * vg.Inch, 10 * vg.Inch
	plotMargin            = vg.Inch / 4
	headingHeight         = vg.Inch * 18 / 10
	plotDPI               = 120
	maxSizeLabels         = 12
	// leastFigure keeps a zero off a logarithmic axis.
	leastFigure = 1e-6
)

// look gives colours that stay apart for colour-blind readers, and shapes for print.
func (m Mode) look() (draw.LineStyle, draw.GlyphStyle) {
	glyph := draw.GlyphStyle{Color: color.Gray{Y: 0x55}, Shape: draw.CircleGlyph{}, Radius: vg.Points(2.5)}
	switch m {
	case Bcopy:
		glyph.Color, glyph.Shape = color.NRGBA{G: 0x72, B: 0xb2, A: 0xff}, draw.BoxGlyph{}
	case Zcopy:
		glyph.Color, glyph.Shape = color.NRGBA{R: 0xd5, G: 0x5e, A: 0xff}, draw.PyramidGlyph{}
	}
	return draw.LineStyle{Color: glyph.Color, Width: vg.Points(1.5)}, glyph
}

func crossoverLine() draw.LineStyle {
	line, _ := Zcopy.look()
	line.Width, line.Dashes = vg.Points(1), []vg.Length{vg.Points(4), vg.Points(3)}
	return line
}

// A panel is one chart. Its figure gives a mode's median, lowest and highest at a size.
type panel struct {
	label       string
	logarithmic bool
	figure      func(Row, Point) [3]float64
}

func (s *Sweep) panels() []panel {
	cost := "CPU at both ends (ns per byte)"
	if s.Test.Kind == measure.RR {
		cost = "Median round trip (µs)"
	}
	return []panel{
		{"Received (MiB/s)", true, func(_ Row, p Point) [3]float64 { return [3]float64{p.MiBPerSecond, p.Lowest, p.Highest} }},
		{"Rate as a multiple of TCP's", false, func(r Row, p Point) [3]float64 {
			tcp := r.Modes[TCP].MiBPerSecond
			return [3]float64{p.MiBPerSecond / tcp, p.Lowest / tcp, p.Highest / tcp}
		}},
		{cost, true, func(_ Row, p Point) [3]float64 { return [3]float64{s.cost(p), s.cost(p), s.cost(p)} }},
	}
}

// Plot draws the sweep as an image file.
func (s *Sweep) Plot(format Format) ([]byte, error) {
	var charts []*plot.Plot
	for _, panel := range s.panels() {
		chart, err := s.chart(panel)
		if err != nil {
			return nil, fmt.Errorf("plotting: %w", err)
		}
		charts = append(charts, chart)
	}

	var image vg.CanvasWriterTo = vgsvg.New(plotWidth, plotHeight)
	if format == PNG {
		image = vgimg.PngCanvas{Canvas: vgimg.NewWith(vgimg.UseWH(plotWidth, plotHeight), vgimg.UseDPI(plotDPI))}
	}
	page := draw.New(image)
	page.SetColor(color.White)
	page.Fill(page.Path())
	s.drawHeading(page)
	s.drawLegend(page)
	stack(page, charts, s.panels())
	var file bytes.Buffer
	_, err := image.WriteTo(&file)
	return file.Bytes(), err
}

// stack draws charts one above another, with their sizes in line. It writes the
// axes' labels itself: plot shortens a logarithmic axis that has one.
func stack(page draw.Canvas, charts []*plot.Plot, panels []panel) {
	tiles := draw.Tiles{
		Rows: len(charts), Cols: 1, PadY: plotMargin,
		PadTop: headingHeight, PadBottom: 2 * plotMargin, PadLeft: plotMargin * 9 / 4, PadRight: plotMargin,
	}
	var left vg.Length
	for i, chart := range charts {
		left = max(left, chart.DataCanvas(tiles.At(page, 0, i)).Min.X)
	}
	upright := centred(11)
	upright.Rotation = math.Pi / 2
	for i, chart := range charts {
		tile := tiles.At(page, 0, i)
		data := chart.DataCanvas(tile)
		tile.Min.X += left - data.Min.X
		chart.Draw(tile)
		page.FillText(upright, vg.Point{X: plotMargin, Y: data.Center().Y}, panels[i].label)
	}
	page.FillText(centred(11), vg.Point{X: (left + page.Max.X - plotMargin) / 2, Y: plotMargin * 3 / 2}, "Message size")
}

func centred(points float64) text.Style {
	return text.Style{Color: color.Black, Font: sans(points), XAlign: text.XCenter, YAlign: text.YTop, Handler: plot.DefaultTextHandler}
}

func sans(points float64) font.Font {
	return font.Font{Typeface: "Liberation", Variant: "Sans", Size: vg.Points(points)}
}

func (s *Sweep) drawHeading(page draw.Canvas) {
	at := vg.Point{X: page.Center().X, Y: page.Max.Y - plotMargin}
	line := func(points float64, words string) {
		page.FillText(centred(points), at, words)
		at.Y -= vg.Points(points * 1.45)
	}
	line(15, s.title())
	for _, verdict := range s.Verdicts() {
		line(10, verdict)
	}
	if s.Repeats > 1 {
		line(10, s.method()+"; bands reach from the slowest run to the fastest.")
	} else {
		line(10, s.method()+".")
	}
}

// drawLegend puts it in a row above the charts, where it can cover no curve.
func (s *Sweep) drawLegend(page draw.Canvas) {
	const sample, gap = vg.Inch / 3, vg.Inch / 12
	style := centred(10)
	style.XAlign, style.YAlign = text.XLeft, text.YCenter
	at := vg.Point{X: vg.Inch * 5 / 4, Y: page.Max.Y - headingHeight + plotMargin*3/4}
	entry := func(line draw.LineStyle, name string) {
		page.StrokeLine2(line, at.X, at.Y, at.X+sample, at.Y)
		page.FillText(style, vg.Point{X: at.X + sample + gap, Y: at.Y}, name)
		at.X += sample + style.Width(name) + 4*gap
	}
	for _, mode := range modes {
		line, glyph := mode.look()
		page.DrawGlyph(glyph, vg.Point{X: at.X + sample/2, Y: at.Y})
		entry(line, mode.title())
	}
	if s.ZcopyWins() != nil {
		entry(crossoverLine(), "zero-copy passes buffer copy")
	}
}

func (s *Sweep) chart(panel panel) (*plot.Plot, error) {
	p := plot.New()
	p.X.Tick.Label.Font, p.Y.Tick.Label.Font = sans(9), sans(9)
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{Y: 0xe4}, color.Gray{Y: 0xe4}
	p.Add(grid)

	for _, mode := range modes {
		if err := s.addCurve(p, panel, mode); err != nil {
			return nil, err
		}
	}
	p.X.Scale, p.X.Tick.Marker = plot.LogScale{}, s.sizeTicks()
	p.X.Min, p.X.Max = p.X.Min/1.5, p.X.Max*1.5 // room for the outer labels, which would shift the axis
	if panel.logarithmic {
		p.Y.Min, p.Y.Max = math.Pow(10, math.Floor(math.Log10(p.Y.Min/1.01))), math.Pow(10, math.Ceil(math.Log10(p.Y.Max*1.01)))
		p.Y.Scale, p.Y.Tick.Marker = plot.LogScale{}, plot.TickerFunc(decadeTicks)
	} else {
		p.Y.Min, p.Y.Max, p.Y.Tick.Marker = 0, p.Y.Max*1.05, plot.TickerFunc(ratioTicks)
	}
	if c := s.ZcopyWins(); c != nil {
		marker, err := plotter.NewLine(plotter.XYs{{X: float64(c.Size), Y: p.Y.Min}, {X: float64(c.Size), Y: p.Y.Max}})
		if err != nil {
			return nil, err
		}
		marker.LineStyle = crossoverLine()
		p.Add(marker)
	}
	return p, nil
}

func (s *Sweep) addCurve(p *plot.Plot, panel panel, mode Mode) error {
	var curves [3]plotter.XYs
	for _, row := range s.Rows {
		for i, y := range panel.figure(row, row.Modes[mode]) {
			curves[i] = append(curves[i], plotter.XY{X: float64(row.Size), Y: max(y, leastFigure)})
		}
	}
	slices.Reverse(curves[2])
	band, err := plotter.NewPolygon(slices.Concat(curves[1], curves[2]))
	if err != nil {
		return err
	}
	line, points, err := plotter.NewLinePoints(curves[0])
	if err != nil {
		return err
	}
	line.LineStyle, points.GlyphStyle = mode.look()
	tint := color.NRGBAModel.Convert(line.Color).(color.NRGBA)
	tint.A = 0x30
	band.Color, band.Width = tint, 0
	p.Add(band, line, points)
	return nil
}

// sizeTicks marks every size, and labels those that have room.
func (s *Sweep) sizeTicks() (ticks plot.ConstantTicks) {
	first, last := float64(s.Rows[0].Size), float64(s.Rows[len(s.Rows)-1].Size)
	room, labelled := math.Log(last/first)/maxSizeLabels, math.Inf(-1)
	for _, row := range s.Rows {
		tick := plot.Tick{Value: float64(row.Size)}
		if at := math.Log(tick.Value); at-labelled >= room {
			tick.Label, labelled = measure.ExactSize(row.Size), at
		}
		ticks = append(ticks, tick)
	}
	return ticks
}

// decadeTicks labels the powers of ten without exponents, and 2 and 5 too on a short axis.
func decadeTicks(lowest, highest float64) (ticks []plot.Tick) {
	first, last := int(math.Round(math.Log10(lowest))), int(math.Round(math.Log10(highest)))
	for exponent := first; exponent <= last; exponent++ {
		for digit := 1; digit == 1 || digit < 10 && exponent < last; digit++ {
			tick := plot.Tick{Value: float64(digit) * math.Pow10(exponent)}
			if digit == 1 || last-first <= 3 && (digit == 2 || digit == 5) {
				tick.Label = strconv.FormatFloat(tick.Value, 'f', max(0, -exponent), 64)
			}
			ticks = append(ticks, tick)
		}
	}
	return ticks
}

// ratioTicks steps by a power of two, so that 1 has a tick unless the axis is very long.
func ratioTicks(_, highest float64) (ticks []plot.Tick) {
	const mostSteps = 8
	step := math.Exp2(math.Ceil(math.Log2(highest / mostSteps)))
	for value := 0.0; value <= highest; value += step {
		ticks = append(ticks, plot.Tick{Value: value, Label: strconv.FormatFloat(value, 'f', -1, 64)})
	}
	return ticks
}
